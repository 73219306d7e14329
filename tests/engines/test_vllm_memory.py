"""The arithmetic of the peak memory, on a stand-in for PyTorch's counters. tests/engines/vllm has the test on a GPU."""

import torch

from rlcore.compat import vllm as vllm_memory


class Gpu:
    """As with vLLM, memory that is asleep still counts as allocated."""

    def __init__(self):
        self.allocated = self.peak = self.asleep = 0

    def allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def reset_peak(self, _device):
        self.peak = self.allocated


def test_the_peak_is_that_of_the_memory_in_use(monkeypatch):
    gpu = Gpu()
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _device: gpu.peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", gpu.reset_peak)
    monkeypatch.setattr(vllm_memory, "_bytes_asleep", lambda: gpu.asleep)
    peak = vllm_memory.PeakMemory(torch.device("cuda", 0))

    gpu.allocate(32)  # the engine
    with peak.sleeping_or_waking():
        gpu.asleep = 32
    assert peak.bytes == 32
    for size in (30, 40, -40):  # the trainer, and the activations of an update
        gpu.allocate(size)
    assert (gpu.peak, peak.bytes) == (102, 70)

    with peak.sleeping_or_waking():
        gpu.asleep = 0
    assert peak.bytes == 70
    gpu.allocate(10)  # generation's activations, beside the trainer and the engine
    assert peak.bytes == 72
