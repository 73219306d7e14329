"""Reading every data block of a recipe, as tasks or as examples, and warning of what is suspicious in its rows."""

import hashlib
import re
from dataclasses import dataclass, field, fields, replace
from types import ModuleType
from typing import Any, Literal

import numpy as np

from rlcore.config.schema import Recipe
from rlcore.config.schema.tasks import DataConfig, Location
from rlcore.config.sets import SetSpec, evaluation_sets, generated_sets, training_sets
from rlcore.core.code_snapshot import CodeSnapshot
from rlcore.core.engine import Sampling
from rlcore.core.stop import StopRequest
from rlcore.core.trajectory import Group
from rlcore.data.cache import RowCache
from rlcore.data.examples import ExampleParser
from rlcore.data.parser import Item, Parser
from rlcore.data.row_set import DataBlock, RowSet
from rlcore.data.sources import is_on_the_hub
from rlcore.data.tasks import Task
from rlcore.formats.hub import Repository
from rlcore.monitor.console import advise, say
from rlcore.rewards.answers import is_text
from rlcore.rewards.pool import RewardPool
from rlcore.rewards.scorer import parts_to_call
from rlcore.rollout.task_set import PlayableSet, TaskSet
from rlcore.run.model_files import ModelFiles
from rlcore.workflows.builtin import workflow_of
from rlcore.workflows.definition import Workflow


@dataclass
class RunData:
    """Tasks are prompts to answer; examples come with their replies. Each set is read as one or the other."""

    tasks: dict[str, TaskSet] = field(default_factory=dict)
    examples: dict[str, RowSet[Group]] = field(default_factory=dict)
    warm_up: RowSet[Group] | None = None
    eval_tasks: dict[str, TaskSet] = field(default_factory=dict)
    eval_examples: dict[str, RowSet[Group]] = field(default_factory=dict)

    @property
    def training(self) -> dict[str, RowSet[Any]]:
        return {name: own.rows for name, own in self.tasks.items()} | self.examples

    @property
    def trained_on(self) -> list[RowSet[Any]]:
        return [*self.training.values(), *([] if self.warm_up is None else [self.warm_up])]

    @property
    def held_out(self) -> dict[str, RowSet[Any]]:
        return {name: own.rows for name, own in self.eval_tasks.items()} | self.eval_examples

    @property
    def rows(self) -> int:
        return sum(map(len, self.training.values()))

    @property
    def task_sets(self) -> list[TaskSet]:
        return [*self.tasks.values(), *self.eval_tasks.values()]

    @property
    def longest_sequence(self) -> int:
        """The most tokens that an engine may have to hold for one episode."""
        return max((own.max_length(own.rows.longest) for own in self.task_sets), default=0)

    @property
    def longest_trained(self) -> int:
        return max((own.max_length(own.rows.longest) for own in self.tasks.values()), default=0)

    def longest_unsplit(self, recipe: Recipe) -> int:
        """A bound on the tokens that training must put into one micro-batch: a sample's longest path, or DPO's pair."""
        together = 2 if recipe.algorithm.name == "dpo" else 1
        examples = [together * rows.longest for rows in self.examples.values()]
        return max(self.longest_trained, 0 if self.warm_up is None else self.warm_up.longest, *examples)

    def weights(self, recipe: Recipe) -> dict[str, float]:
        """Each training set's weight in the mix. By default it is the set's number of rows."""
        return {spec.name: spec.weight or len(self.training[spec.name]) for spec in training_sets(recipe)}

    def fingerprints(self) -> dict[str, str]:
        """A hash of each set that is trained on, by the recipe's key. Checkpoints store them."""
        warm_up = self.warm_up.fingerprint if self.warm_up else hashlib.sha256().hexdigest()
        return {f"{rows.block.key}.path": rows.fingerprint for rows in self.training.values()} | {"sft.path": warm_up}


def supervised_objective(recipe: Recipe) -> Literal["sft", "dpo"]:
    return "dpo" if recipe.algorithm.name == "dpo" else "sft"


def reward_pool(recipe: Recipe, stop: StopRequest | None = None, code: CodeSnapshot | None = None) -> RewardPool:
    return RewardPool(
        [part for spec in generated_sets(recipe) for part in parts_to_call(spec)], recipe.reward, stop, code
    )


@dataclass
class DataReader:
    recipe: Recipe
    policy: ModelFiles
    pool: RewardPool
    keep_going: bool = False  # count the bad rows, where a run would stop at the first

    def read(self) -> RunData:
        recipe, data, modules = self.recipe, RunData(), dict[str, ModuleType]()
        # Every workflow first, so that a mistake in one does not wait for a million rows.
        workflows = {spec.key: workflow_of(spec, modules) for spec in generated_sets(recipe)}
        for spec in [*training_sets(recipe), *evaluation_sets(recipe)]:
            tasks, examples = (data.eval_tasks, data.eval_examples) if spec.is_held_out else (data.tasks, data.examples)
            curriculum = None if spec.is_held_out else recipe.data.curriculum
            block = DataBlock(self._pinned(spec.data), spec.key, curriculum, self.keep_going)
            if spec.key in workflows:
                tasks[spec.name] = self._tasks(spec, workflows[spec.key], block)
            else:
                examples[spec.name] = self._examples(supervised_objective(recipe), block)
        if recipe.sft.steps and (data.training or recipe.reads_store):
            data.warm_up = self._examples(
                "sft", DataBlock(self._pinned(warm_up_block(recipe)), "sft", None, self.keep_going)
            )
        return data

    def _tasks(self, spec: SetSpec, workflow: Workflow, block: DataBlock) -> TaskSet:
        model, rollout, own = self.policy.architecture, self.recipe.rollout, spec.sampling
        stop_ids = frozenset() if rollout.ignore_eos else self.policy.chat.stop_ids
        sampling = Sampling(own.max_new_tokens, own.temperature, stop_ids, tuple(rollout.stop), own.top_k, own.top_p)
        if not spec.is_held_out:
            sampling = replace(
                sampling, records_support=own.top_k > 0, routes_from=0 if rollout.replay_routing else None
            )
        playable = PlayableSet.of(spec, workflow, self.policy.chat, self.pool, sampling, model.vocab, model.context)
        return TaskSet(**vars(playable), rows=_read_block(playable.parser, block))

    def _examples(self, objective: Literal["sft", "dpo"], block: DataBlock) -> RowSet[Group]:
        policy, config, key = self.policy, block.config, block.key
        chat = policy.chat.for_set(config, key)
        parser = ExampleParser(objective, chat, policy.usable_vocab, policy.architecture.context, config, key)
        return _read_block(parser, block)

    def _pinned(self, block: DataConfig) -> DataConfig:
        """With the commit to which the run keeps, if the rows are on the Hub."""
        if not is_on_the_hub(block):
            return block
        repository = Repository(str(block.path), block.revision, is_data_set=True)
        return replace(block, revision=repository.pinned(self.recipe.run.commits))


def warm_up_block(recipe: Recipe) -> DataConfig:
    """The settings for the SFT warm-up's rows: those of `data`, with what `sft` overrides."""
    sft, data = recipe.sft, recipe.data
    elsewhere = {field.name: None for field in fields(Location)} | {"path": sft.path}
    changes: dict[str, Any] = elsewhere if sft.path not in (None, data.path) else {}
    changes |= {
        "revision": sft.revision or changes.get("revision", data.revision),
        "table": sft.table or changes.get("table", data.table),
        "prompt_key": sft.prompt_key or data.prompt_key,
        "response_key": sft.response_key or data.response_key,
    }
    return replace(data, max_prompt_tokens=None, **changes)


def _read_block(parser: Parser[Item], block: DataBlock) -> RowSet[Item]:
    rows, key = RowSet(parser, block, RowCache.from_environment()), block.key
    if rows.is_from_cache:
        say(f"{key}: {len(rows):,} checked row(s) come from the cache")
    if (overlong := rows.overlong).count and block.config.drop_overlong:
        advise(f"{key}: {overlong.count:,} over-long row(s) are left out; first {overlong.first[0]}")
    if rows.dropped_duplicates:
        say(f"{key}: {rows.dropped_duplicates:,} duplicate row(s) are left out")
    if (blank := rows.unanswered).count:
        advise(
            f"{key}: the reward takes the argument `answer`, but {blank.count:,} row(s) have none; first "
            f"{blank.first[0]}"
        )
    return rows


_ANSWERS_LOOKED_AT = 256


def warn_of_data(data: RunData) -> None:
    """Names what is suspicious but may be meant. `check`, `train` and `eval` all call it."""
    for rows in [*data.trained_on, *data.held_out.values()]:
        _warn_of_repeats(rows)
    for held_out in data.held_out.values():
        for trained in data.trained_on:
            _warn_of_overlap(held_out, trained)
    for own in data.task_sets:
        _warn_of_text_answers(own)


def _warn_of_repeats(rows: RowSet[Any]) -> None:
    key = rows.block.key
    if repeats := np.count_nonzero(np.diff(np.sort(rows.identities)) == 0):
        is_held_out = key.startswith("eval.")
        block = "data" if key == "sft" else key
        advice = (
            "intervals and pass@k count them as one problem" if is_held_out else f"{block}.deduplicate=true drops them"
        )
        advise(f"{key}: {repeats:,} row(s) repeat an earlier row's prompt and answer; {advice}")


def _warn_of_overlap(held_out: RowSet[Any], trained: RowSet[Any]) -> None:
    (shared,) = np.nonzero(np.isin(np.array(held_out.questions), np.array(trained.questions)))
    if len(shared):
        first = held_out.items[int(shared[0])]
        where = first.where if isinstance(first, Task) else f"its usable row {shared[0] + 1}"
        advise(
            f"{held_out.block.key}: {len(shared):,} prompt(s) are also in {trained.block.key}, first {where}. The "
            "model trains on them, so its held-out score will be too high; remove them from one of the sets"
        )


def _warn_of_text_answers(own: TaskSet) -> None:
    """An answer such as "about 12 rolls" is compared as text, so the reply "12" would count as wrong."""
    if any(part.name in ("math", "accuracy") for part in own.spec.reward):
        tasks = (own.rows.items[row] for row in range(0, len(own.rows), len(own.rows) // _ANSWERS_LOOKED_AT + 1))
        texts = [task for task in tasks if re.search(r"[^\W\d] \d", task.reference) and is_text(task.reference)]
        if texts:
            first = f"{texts[0].where}: {texts[0].answer!r:.200}"
            advise(
                f"{own.spec.key}: {len(texts)} answer(s) with a number in them are compared as text, first {first}. A "
                "reply with only the number counts as wrong; if it should pass, keep only the number in the answer"
            )
