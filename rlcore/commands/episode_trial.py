"""The episodes that `rlcore check` plays: the real workflow and reward, with an engine in this process."""

import copy
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from rlcore.chat.marked_text import marked_tree
from rlcore.cluster.launch import launcher_for
from rlcore.commands.proofs.miniature import NEW_TOKENS, tiny_copy
from rlcore.config.schema import Recipe
from rlcore.config.schema.models import LoraConfig, ParallelConfig
from rlcore.config.schema.running import RayConfig
from rlcore.core.trajectory import Score
from rlcore.families.slice_map import SliceMap
from rlcore.formats import hf_folder
from rlcore.monitor.console import printable, say, warn
from rlcore.rewards.results import Failure
from rlcore.rollout.groups import Rollouts
from rlcore.rollout.player import Assignment, PlayedGroup
from rlcore.rollout.task_set import PlayableSet, TaskSet
from rlcore.run.identity import snapshot_code
from rlcore.run.model_files import ModelFiles
from rlcore.run.resolve import place_models, worker_setup
from rlcore.run.runtime import running

Weights = Literal["auto", "real", "random"]
_MOST_PARAMETERS = 1e9  # a laptop fetches such a model, and plays an episode with it, in about a minute


def play_episodes(
    recipe: Recipe, policy: ModelFiles, task_sets: Sequence[TaskSet], count: int, weights: Weights
) -> list[str]:
    """Shows an episode for each of the first `count` rows of each set. Returns what would stop a run."""
    assignments = [
        Assignment(draw, own, own.rows.items[draw]) for own in task_sets for draw in range(min(count, len(own.rows)))
    ]
    if not assignments:
        return []
    with tempfile.TemporaryDirectory(prefix="rlcore-check-") as folder:
        code, recipe, most_tokens = snapshot_code(recipe), _on_one_rank(recipe), math.inf
        if weights == "random" or (weights == "auto" and not _is_at_hand(policy)):
            say(f"\nA tiny random model plays, with up to {NEW_TOKENS} tokens a turn; --weights real loads yours.")
            tiny_copy(policy, recipe.model, Path(folder) / "model")
            model = replace(recipe.model, path=f"{folder}/model", revision=None, config_overrides={})
            recipe, most_tokens = replace(recipe, model=model), NEW_TOKENS
        assignments = [each._replace(set=_with_one_sample(each.set, most_tokens)) for each in assignments]
        longest = max(own.max_length(len(task.prompt_ids)) for _, own, task in assignments)
        with launcher_for(recipe) as launcher:
            placed = place_models(recipe, ["policy"], launcher, trains=False)
            setup = replace(worker_setup(placed, longest), trains=False, code=code)
            with running(placed, launcher.start(setup, setup.placement, None)) as runtime:
                runtime.update_engines(0)
                rollouts = runtime.rollouts
                assert rollouts
                played = [rollouts.orchestrator.run(_play(rollouts, each, recipe.train.seed)) for each in assignments]
    has_model, is_random = bool(recipe.reward.model.path), math.isfinite(most_tokens)
    return [error for each in played for error in _report(each, has_reward_model=has_model, is_random=is_random)]


def _is_at_hand(policy: ModelFiles) -> bool:
    is_small = sum(map(math.prod, SliceMap.of(policy.architecture).hf_shapes.values())) <= _MOST_PARAMETERS
    return is_small and (hf_folder.is_hub_name(policy.path) or bool(hf_folder.weight_files(Path(policy.path))))


def _on_one_rank(recipe: Recipe) -> Recipe:
    rollout = replace(recipe.rollout, engine="builtin", placement="colocated", tp=1, ep=1, replicas=None, vllm={})
    return replace(
        recipe,
        launcher="torchrun",
        ray=RayConfig(),
        parallel=ParallelConfig(),
        model=replace(recipe.model, lora=LoraConfig(), dtype="auto", kernels="auto"),
        rollout=replace(rollout, max_staleness=0, replay_routing=False, kv_cache_gib=None),
    )


def _with_one_sample(own: PlayableSet, most_tokens: float) -> PlayableSet:
    """The limit on a context stays the recipe's."""
    parser = copy.copy(own.parser)
    parser.spec = replace(own.spec, sampling=replace(own.spec.sampling, samples=1))
    sampling = replace(
        own.sampling, max_new_tokens=int(min(own.sampling.max_new_tokens, most_tokens)), routes_from=None
    )
    return replace(own, parser=parser, sampling=sampling)


async def _play(rollouts: Rollouts, assignment: Assignment, seed: int) -> PlayedGroup:
    return await rollouts.start(assignment, seed, rollouts.new_watch(1))


def _report(played: PlayedGroup, *, has_reward_model: bool, is_random: bool) -> list[str]:
    (_, own, task), (sample,), (result,) = played.assignment, played.group.samples, played.results
    tokens = sample.trajectory
    if not sample.turns:
        assert isinstance(result, Failure)
        return [f"{own.spec.key}: an episode has failed before its first turn; {result.described(task.where)}"]
    sizes = f"{sample.turns} turn(s) in {len(tokens.branches)} branch(es)"
    say(f"\n--- an episode of {task.where}: {sizes}, with the {tokens.scored} trained tokens between ⟦ and ⟧")
    say(printable(marked_tree(own.chat.decode, played.group.prompt_ids, tokens)))
    if isinstance(result, Score):
        by_turn = f", of which the turns have earned {list(result.turn_rewards)}" * bool(result.turn_rewards)
        say(f"--- its reward is {result.reward:g}{by_turn}")
    elif result and result.kind == "limit" and is_random:
        say("--- it has reached a limit without a score, as is usual with the random model's short replies")
    elif result and (
        own.spec.reward or not has_reward_model or not own.spec.is_scored
    ):  # the reward model is not loaded
        # The model's replies may be the cause, so this need not stop a run.
        say("--- it has FAILED, and has no reward of its own")
        warn(f"{own.spec.key}: this episode has failed; {result.described(task.where)}")
    return []
