"""Watching the hidden states between layers, to find where two implementations part."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from megatron.core import tensor_parallel
from numpy.typing import NDArray

from rlcore.models.gpt import PackedGPT


@contextmanager
def layer_outputs(model: PackedGPT) -> Iterator[dict[int, NDArray[np.float32]]]:
    """Collects [tokens, hidden] of this stage's last pack, by the number of layers passed: 0 is the embedding."""
    outputs: dict[int, NDArray[np.float32]] = {}

    def record(depth: int, _module: Any, _inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if model.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        outputs[depth] = hidden.squeeze(1).float().cpu().numpy().copy()

    modules = {layer.layer_number: layer for layer in model.decoder.layers}
    if model.pre_process:
        modules[0] = model.embedding
    with ExitStack() as hooks:
        for depth, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record, depth)))
        yield outputs
