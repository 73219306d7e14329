"""The experts that transformers chooses, and making it take others."""

from dataclasses import replace

import numpy as np
import torch

from rlcore.core.engine import Sampling
from tests.support import oracle
from tests.support.engines import requests, stream


def _blocks(model):
    return [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")]


def chosen_experts(model, ids):
    """[tokens, layers with experts, experts per token], each token's in rising order."""
    chosen = []
    hooks = [
        each.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1])) for each in _blocks(model)
    ]
    model(torch.tensor([list(ids)], dtype=torch.int64), use_cache=False)
    for hook in hooks:
        hook.remove()
    return np.sort(torch.stack(chosen, 1).numpy())


def force_experts(model, experts_of):
    """`experts_of(ids)` gives the experts [layers, experts per token] of the last of those tokens, or None."""
    config, ids = model.config, []

    def note_ids(_, inputs):
        ids[:] = inputs[0][0].tolist()

    def forcing(number, block):
        def hook(_, inputs):
            hidden, experts = inputs[0], inputs[1].clone()
            for place in range(len(ids)):
                if (given := experts_of(tuple(ids[: place + 1]))) is not None:
                    experts[place] = torch.from_numpy(given[number])
            logits = hidden @ block.gate.weight.T
            is_sigmoid = hasattr(block.gate, "e_score_correction_bias")
            weights = (logits.sigmoid() if is_sigmoid else logits.softmax(-1)).gather(1, experts)
            return hidden, experts, weights / weights.sum(1, keepdim=True) * getattr(config, "routed_scaling_factor", 1)

        return hook

    assert config.norm_topk_prob
    model.register_forward_pre_hook(note_ids)
    for number, block in enumerate(_blocks(model)):
        block.experts.register_forward_pre_hook(forcing(number, block))
    return model


def assert_routes_outlast_stops_and_syncs(engine, older, newer):
    """Each position has the experts of the weights with which it predicted its next token."""
    sampling = Sampling(14, 1.0, stop_ids=frozenset({20, 21}), stop_strings=("e", "t", "a"), routes_from=0)
    batch = requests(sampling, [5, 70, 1])
    # These come later, and find a part of their prompt in the cache. One is a later turn, and one an evaluation.
    longer = np.concatenate([batch[4].prompt_ids[:66], np.int32([7, 8, 9])])
    late = [
        replace(batch[0], id=12 + number, prompt_ids=longer, sampling=replace(sampling, routes_from=start))
        for number, start in enumerate([0, 40, None])
    ]
    engine.load_weights(iter(stream(older)), 0)
    engine.submit(batch)
    done = [each for _ in range(4) for each in engine.step()]
    engine.submit(late)
    done += [each for _ in range(5) for each in engine.step()]
    engine.load_weights(iter(stream(newer)), 1)
    while engine.has_work:
        done += engine.step()

    models, done = [oracle.load(older), oracle.load(newer)], sorted(done, key=lambda each: each.request_id)
    assert done[-1].routes is None and {each.trajectory.finish_reason for each in done} == {"stop", "length"}
    assert {(0,), (0, 1)} <= {tuple(np.unique(each.trajectory.versions)) for each in done}
    for request, completion in zip([*batch, *late[:2]], done[:-1], strict=True):
        drawn, (start, experts) = completion.trajectory, completion.routes
        by_version = np.stack([chosen_experts(model, [*request.prompt_ids, *drawn.ids[:-1]]) for model in models])
        versions = np.pad(drawn.versions, (len(request.prompt_ids) - 1, 0), "edge")
        assert start == request.sampling.routes_from and experts.dtype == np.uint8
        np.testing.assert_array_equal(np.sort(experts), by_version[versions, np.arange(len(versions))][start:])
