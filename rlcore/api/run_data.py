"""Reading every data block of a recipe in the way that its algorithm needs."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

from rlcore.api.model_files import ModelFiles
from rlcore.config.schema import DataConfig, Recipe
from rlcore.tasks.examples import Example, ExampleReader
from rlcore.tasks.reward_function import AnswerNeed
from rlcore.tasks.task_set import Task, TaskReader


@dataclass
class RunData:
    """Tasks are prompts to answer; examples come with their replies. Each block is read as one or the other."""

    tasks: list[Task] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    warm_up: list[Example] = field(default_factory=list)
    eval_tasks: dict[str, list[Task]] = field(default_factory=dict)
    eval_examples: dict[str, list[Example]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return len(self.tasks or self.examples)

    @property
    def longest_prompt(self) -> int:
        """Of those that an engine gets."""
        return max((len(task.prompt_ids) for own in [self.tasks, *self.eval_tasks.values()] for task in own), default=0)

    def fingerprints(self) -> dict[str, str]:
        """Of what is trained on, by the recipe's key. Checkpoints store them."""
        rows = (json.dumps(task.row, sort_keys=True).encode() + task.prompt_ids.tobytes() for task in self.tasks)
        return {"data.path": _sha256(chain(rows, _tokens(self.examples))), "sft.path": _sha256(_tokens(self.warm_up))}


def _tokens(examples: list[Example]) -> Iterator[bytes]:
    for group in chain.from_iterable(examples):
        yield group.prompt_ids.tobytes() + b"".join(sample.trajectory.ids.tobytes() for sample in group.samples)


def _sha256(parts: Iterator[bytes]) -> str:
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return checksum.hexdigest()


def supervised_objective(recipe: Recipe) -> Literal["sft", "dpo"]:
    return "dpo" if recipe.algorithm.name == "dpo" else "sft"


def read_data(recipe: Recipe, policy: ModelFiles, answer_need: AnswerNeed) -> RunData:
    model, sft, data = policy.architecture, recipe.sft, RunData()
    tasks = TaskReader(policy.chat, answer_need, model.vocab, model.context, recipe.rollout.max_new_tokens)

    def examples(config: DataConfig, key: str, objective: Literal["sft", "dpo"]) -> list[Example]:
        return ExampleReader(policy.chat, policy.usable_vocab, model.context, config, key).read(objective)

    if recipe.is_supervised:
        data.examples = examples(recipe.data, "data", supervised_objective(recipe))
    else:
        data.tasks = tasks.read(recipe.data, "data")
    if sft.steps:
        config = replace(
            recipe.data,
            path=sft.path or recipe.data.path,
            prompt_key=sft.prompt_key or recipe.data.prompt_key,
            response_key=sft.response_key or recipe.data.response_key,
            max_prompt_tokens=None,
        )
        data.warm_up = examples(config, "sft", "sft")
    for name, config in recipe.eval.sets.items():
        if recipe.eval.metric == "reward":
            data.eval_tasks[name] = tasks.read(config, f"eval.sets.{name}")
        else:
            data.eval_examples[name] = examples(config, f"eval.sets.{name}", supervised_objective(recipe))
    return data
