"""Watching the hidden states between layers, to find where two implementations part."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from megatron.core import tensor_parallel
from numpy.typing import NDArray


@contextmanager
def layer_outputs(chunks: Any) -> Iterator[dict[int, NDArray[np.float32]]]:
    """Collects [tokens, hidden] of this rank's first pack, by the number of layers passed: 0 is the embedding."""
    outputs: dict[int, NDArray[np.float32]] = {}

    def record(depth: int, module: Any, _inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        if module.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        outputs.setdefault(depth, hidden.squeeze(1).float().cpu().numpy().copy())

    modules = {layer.layer_number: layer for chunk in chunks for layer in chunk.decoder.layers}
    if chunks[0].pre_process:
        modules[0] = chunks[0].embedding
    with ExitStack() as hooks:
        for depth, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(record, depth)))
        yield outputs
