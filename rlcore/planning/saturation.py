"""Where speed, and not memory, limits a micro-batch."""

import math

from rlcore.core.layout import Layout

# Tokens are those of one CP rank.
_ENOUGH_ON_GPUS = 32_768
_ENOUGH_ON_CPUS = {4: 1024, 2: 4096}  # by the dtype's bytes: larger products are no faster, and they crowd the caches

_BATCHES_PER_BUBBLE = 8  # a stage then idles for a ninth of an update
_LEAST_IN_A_PIPELINE = 4096  # tokens; below these, small products cost more than the bubble
_PROMPTS_PER_BATCH = 4  # each part of a split group repeats the prompt, which must stay a small part of it


def enough_tokens(device_kind: str, itemsize: int, layout: Layout) -> int:
    """Beyond these, a micro-batch gains nothing from further groups."""
    return layout.cp * (_ENOUGH_ON_GPUS if device_kind == "cuda" else _ENOUGH_ON_CPUS[itemsize])


def pipeline_budget(budget: int, layout: Layout, tokens: int, longest_prompt: int) -> int:
    """`budget`, lowered if a mini-batch of `tokens` would make too few micro-batches to keep a pipeline busy."""
    if layout.pp == 1:
        return budget
    wanted = _BATCHES_PER_BUBBLE * (layout.pp - 1) / layout.vpp
    even = math.ceil(tokens / layout.dp / wanted)
    return min(budget, max(even, layout.cp * _LEAST_IN_A_PIPELINE, _PROMPTS_PER_BATCH * longest_prompt))
