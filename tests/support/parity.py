"""Comparing every rank's log-probs and raw gradients with the oracle's."""

import pytest
import torch

from rlcore.families.slice_map import as_index
from tests.support import oracle
from tests.support.workers import build, own_gradients, own_share


def _on_rank(setup, groups):
    worker, share = build(setup), own_share(setup, groups)
    logprobs = worker.logprobs(share, "policy")
    metrics = worker.compute_gradients(share).metrics
    return logprobs, metrics, own_gradients(setup, worker), worker.apply_gradients(0.0)


def assert_matches_transformers(ranks, setup, groups):
    recipe, model = setup.recipe, oracle.load(setup.source.folder)
    logprobs, loss, entropy = oracle.grpo_backward(
        model,
        groups,
        temperature=recipe.rollout.temperature,
        kl_coef=recipe.algorithm.kl_coef,
        vocab=setup.source.usable_vocab,
    )
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    own_logprobs, metrics, own_slices, norms = zip(
        *ranks(setup.layout.world_size).run(_on_rank, setup, groups), strict=True
    )

    assert sorted(key for answer in own_logprobs for key in answer) == sorted(logprobs)
    for answer in own_logprobs:
        for key, values in answer.items():
            oracle.assert_close(values, logprobs[key], f"the log-probs of sample {key}")
    assert sum(own.get("loss", 0) for own in metrics) == pytest.approx(loss, rel=oracle.TOLERANCE)
    assert sum(own.get("entropy", 0) for own in metrics) == pytest.approx(entropy, rel=oracle.TOLERANCE)
    assert_slices_equal(own_slices, gradients)
    norm = torch.stack([gradient.double().norm() for gradient in gradients.values()]).norm().item()
    assert norms == pytest.approx([norm] * len(norms), rel=oracle.TOLERANCE)


def assert_slices_equal(slices_by_rank, tensors):
    """Every replica must be right, and no element may be left unchecked."""
    checked = {name: torch.zeros(tensor.shape, dtype=torch.bool) for name, tensor in tensors.items()}
    largest = {name: tensor.abs().max().item() for name, tensor in tensors.items()}
    for rank, slices in enumerate(slices_by_rank):
        for piece, values in slices:
            name, index = piece.hf_name, as_index(piece.hf_region)
            oracle.assert_close(values, tensors[name][index], f"{name} on rank {rank}", largest[name])
            checked[name][index] = True
    assert [name for name, seen in checked.items() if not seen.all()] == []
