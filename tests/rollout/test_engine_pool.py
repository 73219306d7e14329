import numpy as np

from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.core.engine import Request, Sampling, Stream, generate
from rlcore.core.workers import Worker
from rlcore.rollout.engine_pool import EnginePool
from tests.support.runs import as_under_torchrun
from tests.support.workers import setup_for


def _replicas_of(setup, prompt_lengths):
    prompts = [np.full(length, 9, np.int32) for length in prompt_lengths]
    requests = [Request(key, ids, Sampling(2, 1.0), Stream(0, key, 0)) for key, ids in enumerate(prompts)]
    with torchrun_launcher() as launcher:
        workers = launcher.start(setup, setup.placement, 1)
        workers.call_all(Worker.sync_weights, 0).result()
        pool = EnginePool(workers, setup.placement)
        generate(pool, requests)  # finished requests are no load
        pool.submit(requests)
        return [sorted(each.request_id for each in own) for own in workers.call_all(Worker.poll).result()]


def test_replicas_are_balanced_by_tokens_and_siblings_stay_together(cpu_ranks, tiny_model):
    setup = setup_for(tiny_model, "parallel.dp=2")
    assert cpu_ranks(2).run(as_under_torchrun, _replicas_of, setup, [50, 50, 5, 5, 6, 6])[0] == [[0, 1], [2, 3, 4, 5]]
    assert cpu_ranks(2).run(as_under_torchrun, _replicas_of, setup, [5, 5, 5, 5])[0] == [[0, 1], [2, 3]]
