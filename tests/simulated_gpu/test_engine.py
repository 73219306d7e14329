"""The built-in engine's forward passes on a GPU. Sampling needs values, so the test chooses the tokens."""

import numpy as np
import pytest
import torch

from rlcore.core.engine import Request, Sampling, Stream
from rlcore.engines.generation import DrawnToken, Generation
from tools.simulated_gpu.job import Job
from tools.simulated_gpu.rank import simulated_rank

pytestmark = pytest.mark.simulated


def _shapes_and_waits(job):
    prompts = [np.arange(length, dtype=np.int32) for length in (40, 40, 9, 50)]
    waiting = [Generation(Request(n, ids, Sampling(9, 1.0), Stream(0, n, 0))) for n, ids in enumerate(prompts)]
    with simulated_rank(job, with_engine=True) as rank:
        rank.worker.sync_weights(0)
        batch, shapes = rank.worker.engine._batch, []
        with torch.no_grad(), rank.gpu.traced() as trace:
            for step, joining in enumerate([waiting[:3], [], waiting[3:], []]):  # the last goes on from a cached prompt
                logits = batch.advance(joining)
                shapes.append((len(logits), logits.device.type))
                for sequence in batch.running:  # the first two part after a token
                    sequence.append(DrawnToken(step * sequence.request.id, 0.0), 0, str)
        return shapes, [wait.cause for wait in trace.waits.elements()]


@pytest.mark.parametrize("fuse", ["true", "false"])
def test_prompts_and_replies_that_branch_stay_on_the_device(simulating, fuse):
    shapes, waits = simulating(_shapes_and_waits, Job("gpu_24gb", (f"model.fuse={fuse}",), layers=2))
    assert shapes == [(3, "cuda"), (3, "cuda"), (4, "cuda"), (4, "cuda")]
    assert len(waits) <= 1  # the first use of RoPE's frequencies


@pytest.mark.parametrize(("model", "layers"), [("qwen3_5_27b", 4), ("moonlight_16b_a3b", 1)])
def test_so_do_recurrent_states_and_latents(simulating, model, layers):
    shapes, waits = simulating(_shapes_and_waits, Job("gsm8k", (f"model={model}",), layers=layers, memory_gib=140))
    assert shapes == [(3, "cuda"), (3, "cuda"), (4, "cuda"), (4, "cuda")] and len(waits) <= 1
