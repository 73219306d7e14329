"""A batch leaves the controller once for all the ranks that share it."""

import numpy as np

from rlcore.cluster.ray_launcher import ray_launcher
from rlcore.cluster.torchrun_launcher import torchrun_launcher
from rlcore.config.schema.running import RayConfig
from rlcore.core.layout import Layout, Placement
from rlcore.core.workers import Call
from tests.support import fork_server
from tests.support.runs import as_under_torchrun

PLACEMENT = Placement(Layout(1, 4, (1,)), 1, 0, colocated=True)
PICKLED = []


class Share:
    def __init__(self, array):
        self.array = array

    def __reduce__(self):
        PICKLED.append(int(self.array[0]))
        return Share, (self.array,)


class Summer:
    def __init__(self, info):
        pass

    def total(self, share):
        return int(share.array.sum()), share.array.flags.writeable

    def close(self):
        pass


def _totals(launching):
    first, second = (Share(np.full(100_000, value)) for value in (1, 2))
    PICKLED.clear()
    with launching as launcher:
        ranks = launcher.start(Summer, PLACEMENT, 1)
        answers = ranks.dispatch([Call("total", bulk=share) for share in (first, second, second, second)]).result()
        assert ranks.map(abs, range(-9, 0)) == list(range(9, 0, -1))
    assert [total for total, _ in answers] == [100_000, 200_000, 200_000, 200_000] and PICKLED.count(2) == 1
    return answers


def _under_torchrun():
    return _totals(torchrun_launcher())


def test_under_torchrun_the_ranks_pass_it_on(cpu_ranks):
    assert cpu_ranks(4).run(as_under_torchrun, _under_torchrun)[0]


def test_under_ray_the_ranks_read_it_in_the_object_store(monkeypatch):
    for name, value in fork_server.variables().items():
        monkeypatch.setenv(name, value)
    assert not any(is_a_copy for _, is_a_copy in _totals(ray_launcher(RayConfig(device="cpu")))[1:])
