"""How a step's samples fall into micro-batches, if every one has the greatest length."""

import math
from dataclasses import dataclass

from rlcore.config.schema import Recipe
from rlcore.config.sets import SetSpec, training_sets
from rlcore.core.layout import Layout


@dataclass(frozen=True)
class Microbatches:
    count: int  # of a DP rank in one mini-batch
    pieces: int  # in each: groups, or parts of one that repeat its prompt
    samples: int  # of a piece


@dataclass(frozen=True)
class Workload:
    prompt: int  # tokens
    reply: int
    group_size: int
    prompts: int  # of a step
    minibatches: int
    in_pairs: bool = False  # which are never split

    @classmethod
    def of(cls, recipe: Recipe, prompt_tokens: int, context: int) -> "Workload":
        sets: list[SetSpec] = training_sets(recipe.with_both_sides)
        prompt = min(prompt_tokens, context - 1)
        reply = min(max((spec.max_tokens for spec in sets), default=recipe.rollout.max_new_tokens), context - prompt)
        size = {"sft": 1, "dpo": 2}.get(recipe.algorithm.name, recipe.algorithm.group_size)
        return cls(
            prompt, reply, size, recipe.train.prompts_per_step, recipe.train.minibatches, recipe.algorithm.name == "dpo"
        )

    def microbatches(self, layout: Layout, budget: int) -> Microbatches:
        """As `rlcore.run.balance` cuts them."""
        prompts = math.ceil(self.prompts / self.minibatches)
        fits = max(1, min(self.group_size, (budget - self.prompt) // self.reply))
        samples = self.group_size if self.in_pairs else min(fits, math.ceil(prompts * self.group_size / layout.dp))
        pieces, length = math.ceil(prompts * math.ceil(self.group_size / samples) / layout.dp), self.length(samples)
        wanted = max(1 if layout.pp == 1 else 2 * layout.pp, math.ceil(pieces * length / budget))
        each = min(math.ceil(pieces / wanted), max(1, budget // length))
        count = math.ceil(pieces / each)
        return Microbatches(count + -count % layout.pp if layout.vpp > 1 else count, each, samples)

    def length(self, samples: int) -> int:
        return self.prompt + samples * self.reply

    def cached_tokens(self, sequences: int) -> int:
        """In an engine, where siblings share their prompt."""
        return math.ceil(sequences / self.group_size) * self.prompt + sequences * self.reply
