"""Workarounds for what vLLM reports beside a token: the support that it was drawn from."""

import functools
from importlib import import_module
from typing import Any

from rlcore.core.support import MAX_SUPPORT


@functools.cache
def bound_sampling_masks() -> None:
    """A mask of more than `MAX_SUPPORT` tokens is reported as empty.

    vLLM reports masks for all requests or for none. For an evaluation without top-k, it would make a Python list of
    the whole vocabulary for every token.
    """
    from vllm.platforms import current_platform

    if current_platform.uses_standalone_cpu_model_runner():
        masks = import_module("vllm.v1.worker.cpu.sampler").CPUSamplingMaskTensors
    else:
        masks = import_module("vllm.v1.worker.gpu.sample.output").SamplingMaskTensors
    to_lists = masks.tolists

    def to_bounded_lists(self: Any, *arguments: Any) -> Any:
        return to_lists(self._replace(counts=self.counts * (self.counts <= MAX_SUPPORT)), *arguments)

    masks.tolists = to_bounded_lists
