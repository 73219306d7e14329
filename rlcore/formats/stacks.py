"""Tensors that a Hugging Face folder may store as one: all experts of a layer, or the parts of a fused matrix.

The slice map always names the parts, such as `mlp.experts.3.up_proj.weight`. A rule's `stacked` names the whole.
"""

from typing import NamedTuple

from rlcore.families.slice_map import Region, SliceMap
from rlcore.layers.tensors import Index, Shape


class Part(NamedTuple):
    """Where one of the slice map's tensors lies in a stack."""

    stack: str
    stack_shape: Shape
    expert: Index  # on the stack's first axis; empty if the rule has no experts
    first_row: int

    def region_of(self, region: Region) -> Region:
        """In the stack, for a region of the part."""
        rows = range(self.first_row + region[0].start, self.first_row + region[0].stop)
        return (*(range(at, at + 1) for at in self.expert), rows, *region[1:])


def stacked_parts(slice_map: SliceMap) -> dict[str, Part]:
    """By the slice map's name, for each tensor that a folder may store in a stack."""
    parts = {}
    for rule in slice_map.rules:
        if not rule.stacked:
            continue
        shape = (rule.experts, *rule.shape) if rule.experts else rule.shape
        for index in rule.indices():
            stack, row = rule.hf_name(rule.stacked, index), 0
            for name, own in rule.sources.items():
                parts[rule.hf_name(name, index)] = Part(stack, shape, index[-1:] if rule.experts else (), row)
                row += own[0]
    return parts
