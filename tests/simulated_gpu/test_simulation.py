"""The simulation itself: what it refuses, what it calls a wait, and what it counts."""

import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.simulated_gpu.expected_waits import assert_only_expected_waits
from tests.support.programs import program
from tools.simulated_gpu import native
from tools.simulated_gpu.gpu import Gpu
from tools.simulated_gpu.job import Job
from tools.simulated_gpu.rules import DeviceError
from tools.simulated_gpu.update import simulate_update

pytestmark = pytest.mark.simulated

SMALL = Job("gpu_24gb", ("train.max_tokens_per_microbatch=4096",), layers=1)


def _offloaded(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


REFUSED = {  # each gets a [4, 4] tensor on the GPU
    "sum": lambda x: x + torch.ones(4),
    "product": lambda x: x @ torch.ones(4, 4),
    "embedding": lambda x: functional.embedding(torch.arange(2), x),
    "index_select": lambda x: x.index_select(0, torch.arange(2)),
    "gather": lambda x: x.gather(0, torch.zeros(1, 4, dtype=torch.int64)),
    "stack of scalars": lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
    "into a CPU scalar": lambda x: torch.tensor(1.0).add_(x.sum()),
    "GPU index of a CPU tensor": lambda x: torch.ones(4)[x.argmax(0)],
    "foreach": lambda x: torch._foreach_add_([x], [torch.ones(4, 4)]),
    "another GPU": lambda x: x.to("cuda:0"),
    "offloaded": lambda x: _offloaded(x) * 2,
    "all_reduce": lambda x: dist.all_reduce(torch.ones(4)),
    "all_gather": lambda x: dist.all_gather([torch.empty(4, 4)] * 2, x),
    "send": lambda x: dist.send(torch.ones(4), 1),
    "irecv": lambda x: dist.irecv(torch.ones(4), 1),
    "send with gaps": lambda x: dist.send(x[:, :2], 1),
}
WAITING = {
    "item": (lambda x: x.sum().item(), ["item"]),
    "if": (lambda x: bool(x.any()), ["item"]),
    "in inference mode": (lambda x: torch.inference_mode()(x.sum().item)(), ["item"]),
    "equal": (lambda x: torch.equal(x, x), ["item"]),
    "tolist": (lambda x: x.tolist(), ["download"]),
    "cpu": (lambda x: x.cpu(), ["download"]),
    "into pageable memory": (lambda x: torch.empty(4, 4).copy_(x, non_blocking=True), ["download"]),
    "tensor": (lambda x: torch.tensor([1.0], device=x.device), ["upload"]),
    "from pageable memory": (lambda x: torch.ones(4).to(x.device, non_blocking=True), ["upload"]),
    "blocking, from pinned memory": (lambda x: torch.ones(4).pin_memory().cuda(), ["upload"]),
    "CPU index": (lambda x: x[torch.arange(2)], ["upload"]),
    "mask": (lambda x: x[x > 0], ["shape from data"]),
    "nonzero": (lambda x: x.nonzero(), ["shape from data"]),
    "repeat_interleave": (lambda x: x.repeat_interleave(x.argmax(0), dim=0), ["shape from data"]),
    "synchronize": (lambda x: torch.cuda.synchronize(), ["synchronize"]),
    "from pinned memory": (lambda x: torch.ones(4).pin_memory().to(x.device, non_blocking=True), []),
    "to pinned memory": (lambda x: x.to("cpu", non_blocking=True), []),
    "CPU scalar": (lambda x: x * torch.tensor(2.0), []),
    "collective": (lambda x: dist.all_reduce(x), []),
}


def _waits_of(name):
    function = REFUSED[name] if name in REFUSED else WAITING[name][0]
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        with Gpu() as gpu, gpu.traced() as trace:
            function(torch.ones(4, 4, device="cuda"))
    finally:
        dist.destroy_process_group()
    return list(trace.waits.elements())


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_what_a_gpu_would(simulating, name):
    with pytest.raises(DeviceError, match=f"test_simulation.py:{REFUSED[name].__code__.co_firstlineno} "):
        simulating(_waits_of, name)


@pytest.mark.parametrize("name", WAITING)
def test_it_sees_each_wait_with_its_line(simulating, name):
    function, causes = WAITING[name]
    found = [(wait.cause, wait.line.number) for wait in simulating(_waits_of, name)]
    assert found == [(cause, function.__code__.co_firstlineno) for cause in causes]


def _traced_product():
    with Gpu() as gpu:
        left, right = (torch.empty(rows, 512, dtype=torch.bfloat16, device="cuda") for rows in (1024, 256))
        with gpu.traced() as trace:
            (left @ right.T).float().sum()
        return trace, gpu.memory.now


def test_it_counts_bytes_and_operations(simulating):
    trace, left_over = simulating(_traced_product)
    inputs, product = 2 * 512 * (1024 + 256), 2 * 1024 * 256
    assert (trace.start, trace.peak, left_over) == (inputs, inputs + 3 * product, inputs)
    assert [(each.name, each.moved, each.flops) for each in trace.kernels] == [
        ("mm", inputs + product, 2 * 1024 * 512 * 256),
        ("_to_copy", 3 * product, 0),
        ("sum", 2 * product + 4, 0),
    ]


def test_its_products_add_up_to_the_models_flops(update_of):
    update = update_of(SMALL)
    kernels = update.traces["policy gradients"].kernels
    # The backward pass of attention has seven products, where the model's count has four.
    again = sum(each.flops for each in kernels if each.name == "attention_forward") * 3 / 2
    assert sum(each.flops for each in kernels) == pytest.approx(update.model_flops + again, rel=1e-4)


def _with_positions_left_on_the_cpu():
    with patch("rlcore.trainer.packing.on_device", lambda array, device: torch.from_numpy(array)):
        simulate_update(SMALL)


def test_a_planted_cpu_tensor_fails(simulating):
    with pytest.raises(DeviceError, match=r"mixes GPU tensors with a CPU tensor .*, at \S+\.py:\d+"):
        simulating(_with_positions_left_on_the_cpu)


def _with_a_look_at_each_norm():
    from rlcore.layers.training import RMSNorm

    forward = RMSNorm.forward

    def looking(norm, hidden):
        assert hidden.abs().max().item() < 1e4
        return forward(norm, hidden)

    with patch.object(RMSNorm, "forward", looking):
        return simulate_update(SMALL)


def test_a_planted_item_fails(simulating, update_of):
    assert_only_expected_waits(update_of(SMALL))
    with pytest.raises(AssertionError, match=r"test_simulation.py:\d+ in .*looking: assert hidden.abs"):
        assert_only_expected_waits(simulating(_with_a_look_at_each_norm))


def test_the_command_reports_a_rank():
    program(native.COMPILER)
    arguments = ["gpus_8", "--gpus=8", "rollout.max_new_tokens=1024", "--rank=7", "--layers=2", "--prompt-tokens=100"]
    output = subprocess.check_output([sys.executable, "-m", "tools.simulated_gpu", *arguments], text=True)
    assert output.startswith("1 layers on this rank; 2 micro-batches of 24,852 tokens")
    assert all(part in output for part in ("planned", "kernels", "GB moved", "_communicate_shapes", "estimated MFU"))
