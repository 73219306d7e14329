"""`rlcore verify`: do transformers, Megatron at a layout and the engine give one model the same log-probs?"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rlcore.algorithms.checks import checked_algorithm
from rlcore.cluster.launch import launcher_for
from rlcore.cluster.worker import WorkerSetup
from rlcore.commands.proofs.logprobs import compare_logprobs, sync_and_draw, transformers_logprobs
from rlcore.config.schema import Recipe
from rlcore.core.batch import Counts, Share, TrainGroup
from rlcore.core.errors import RunError, UserError
from rlcore.core.trajectory import TokenValues
from rlcore.core.workers import Worker
from rlcore.families.quantization import without_quantization
from rlcore.formats.megatron_weights import is_megatron_checkpoint
from rlcore.formats.transformers_model import TransformersModel, check_that_transformers_knows
from rlcore.monitor.console import say
from rlcore.run.guard import logprob_bound
from rlcore.run.models import RemoteModel, remote_models
from rlcore.run.resolve import place_models, with_absolute_paths, worker_setup
from rlcore.weights.conversion import Conversion

_QUESTIONS = (
    "Why is the sky blue?",
    "A train covers 180 km in 2.5 hours. How long does it take for 288 km? Explain each step.",
    "Write a short story about a lighthouse keeper who finds a letter in a bottle. " * 3,
)
_LAYER_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}  # of a token's hidden state, relative to its norm


def verify(recipe: Recipe) -> None:
    recipe = with_absolute_paths(recipe)
    if checked_algorithm(recipe).roles != ("policy",) or recipe.is_supervised:
        raise UserError(
            "verify compares only the policy and its engine; leave out algorithm, critic, teacher and reward keys"
        )
    with launcher_for(recipe) as launcher:
        placed = place_models(recipe, ["policy"], launcher)
        check_that_transformers_knows(placed.models["policy"].config, recipe.model.trust_remote_code)
        chat, context = placed.models["policy"].chat, placed.models["policy"].architecture.context
        room = context - recipe.rollout.max_new_tokens
        if room < 1:
            raise UserError(f"rollout.max_new_tokens must be below the model's context of {context}")
        texts = [chat.render([{"role": "user", "content": question}]) for question in _QUESTIONS]
        prompts = [ids[:room] for ids in chat.encode(texts)]
        setup = worker_setup(placed, max(map(len, prompts)) + recipe.rollout.max_new_tokens)
        say("\n".join(placed.summary))
        workers = launcher.start(setup, setup.placement, recipe.parallel.threads)
        groups = sync_and_draw(setup, workers, prompts)
        megatron, layers = _run_megatron(remote_models(placed, workers)["policy"], groups)
    with _as_hf_folder(setup) as folder:
        oracle = TransformersModel(folder, setup.source.usable_vocab, recipe.model.trust_remote_code)
        _compare(setup, oracle, groups, megatron, layers)


@contextmanager
def _as_hf_folder(setup: WorkerSetup) -> Iterator[Path]:
    """transformers reads neither a Megatron checkpoint nor the recipe's overrides, and dequantizes only some models."""
    source = setup.source
    is_quantized = without_quantization(source.config) != source.config
    if not (is_megatron_checkpoint(source.folder) or setup.recipe.model.config_overrides or is_quantized):
        yield source.folder
        return
    with TemporaryDirectory(prefix="rlcore-verify-") as name:
        Conversion(source).to_hf(Path(name, "model"))
        yield Path(name, "model")


def _run_megatron(
    policy: RemoteModel, groups: list[TrainGroup]
) -> tuple[dict[int, TokenValues], dict[int, TokenValues]]:
    """Each sample's log-probs, and the hidden states of the last group's first sample."""
    logprobs = policy.forward(groups).result()
    layers = policy.ranks.call_all(Worker.layer_outputs, Share([groups[-1:]], Counts.of(groups[-1:]))).result()
    return logprobs, {depth: states for answer in layers for depth, states in answer.items()}


def _compare(
    setup: WorkerSetup,
    oracle: TransformersModel,
    groups: list[TrainGroup],
    megatron: dict[int, TokenValues],
    layers: dict[int, TokenValues],
) -> None:
    bound = logprob_bound(setup.recipe)
    pairs = compare_logprobs(groups, megatron, transformers_logprobs(oracle, groups, setup.recipe.rollout.temperature))
    say(f"\nlog-prob gaps over {len(pairs[0].values)} tokens        mean   90th pct.     largest")
    for gaps in pairs:
        figures = f"{gaps.values.mean():12.2e}{gaps.typical:12.2e}{gaps.values.max():12.2e}"
        say(f"{f'{gaps.first} - {gaps.second}':29}{figures}  {'ok' if gaps.are_within(bound) else 'TOO LARGE'}")
    failed = [(gaps.first, gaps.second) for gaps in pairs if not gaps.are_within(bound)]
    if ("Megatron", "transformers") in failed:
        expected = oracle.layer_outputs(
            np.concatenate([groups[-1].prompt_ids, groups[-1].samples[0].trajectory.ids[:-1]])
        )
        raise RunError(f"Megatron departs from transformers {_departure(layers, expected, setup.recipe.model.dtype)}")
    if failed:
        raise RunError(f"the engine departs from {failed[0][1]}, beyond rollout.max_logprob_gap={bound:g}")


def _departure(layers: dict[int, TokenValues], expected: list[TokenValues], dtype: str) -> str:
    for depth, truth in enumerate(expected):
        errors = np.linalg.norm(layers[depth][: len(truth)] - truth, axis=1) / (np.linalg.norm(truth, axis=1) + 1e-12)
        if not errors.mean() <= _LAYER_TOLERANCE[dtype]:
            place = f"layer {depth - 1}, counted from 0" if depth else "the embedding"
            return f"first in {place}, by {errors.mean():.2g} of the hidden state's norm"
    return "although no layer differs by more than rounding; look at the final norm and the output layer"
