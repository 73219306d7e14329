"""Comparing every rank's outputs and raw gradients with the oracle's."""

import pytest
import torch

from rlcore.core.batch import mean_metrics
from rlcore.core.parts import whole_outputs
from rlcore.core.roles import role_trained_by
from rlcore.families.slice_map import as_index
from tests.support import oracle
from tests.support.workers import build, own_gradients, own_share


def _on_rank(setup, groups, objective):
    role = role_trained_by(objective)
    worker, share = build(setup), own_share(setup, groups, role)
    outputs = worker.forward(share, role)
    report = worker.compute_gradients(share, objective)
    return outputs, report, own_gradients(setup, worker, role), worker.apply_gradients(0.0, role)


def gradients_on_ranks(ranks, setup, groups, objective="reinforcement"):
    """The ranks' outputs, their reports, their gradients and their gradient norms."""
    return list(zip(*ranks(setup.layout.world_size).run(_on_rank, setup, groups, objective), strict=True))


def assert_matches_transformers(ranks, setup, groups, objective="reinforcement", model=None):
    role = role_trained_by(objective)
    model = model or oracle.load(setup.sources[role].folder)
    outputs, metrics = oracle.backward(model, groups, setup.recipe, objective, setup.source.usable_vocab)
    gradients = oracle.gradients(model)
    own_outputs, reports, own_slices, norms = gradients_on_ranks(ranks, setup, groups, objective)

    keys = [key for answer in own_outputs for key in answer]
    assert len(keys) == len(set(keys)) and sorted(whole_outputs(own_outputs)) == sorted(outputs)
    for key, values in whole_outputs(own_outputs).items():
        oracle.assert_close(values, outputs[key], f"the outputs for sample {key}")
    assert {name: mean_metrics(reports)[name] for name in metrics} == pytest.approx(metrics, rel=oracle.TOLERANCE)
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
