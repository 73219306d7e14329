"""Tensor rules: how Hugging Face tensors make up one of Megatron's, and how tensor parallelism splits it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

LAYERS = "decoder.layers."  # Megatron's key for any tensor of a layer begins with this
OUTPUT_NORM = ".post_layernorm.weight"  # follows the key of a linear layer whose output is normed

Shape = tuple[int, ...]
Index = tuple[int, ...]  # picks one of a rule's tensors: (), (layer,) or (layer, expert)


@dataclass(frozen=True)
class TensorRule:
    """A Megatron tensor: Hugging Face tensors joined along their first axis. Each layer or expert may have one."""

    key: str  # in Megatron's sharded state dict
    sources: dict[str, Shape]  # by name, which may hold {layer} and {expert}
    # How TP splits it. "rows" splits each source alike; "vocabulary" first pads the rows to a multiple of TP.
    split: Literal["replicated", "rows", "columns", "vocabulary"] = "replicated"
    interleave: int = 1  # the sources alternate this many times: q, k and v do so once per KV head
    layers: Sequence[int] = ()  # those that have the tensor
    experts: int = 0

    @property
    def shape(self) -> Shape:
        shapes = list(self.sources.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def is_linear(self) -> bool:
        """Whether it is the weight of a linear layer inside a decoder layer. LoRA can adapt those."""
        return self.split in ("rows", "columns") and self.key.endswith(".weight")

    def indices(self) -> Iterator[Index]:
        return product(*filter(None, [self.layers, range(self.experts)]))


def hf_name(template: str, index: Index) -> str:
    return template.format(**dict(zip(("layer", "expert"), index, strict=False)))


def norm_rule(key: str, module: str, size: int) -> TensorRule:
    return TensorRule(key, {f"{module}.weight": (size,)})


def column_parallel_rules(
    key: str, outputs: dict[str, int], inputs: int, bias: bool = False, interleave: int = 1
) -> Iterator[TensorRule]:
    """One linear layer that fuses several Hugging Face modules. `outputs` gives each module's width."""
    weights = {f"{name}.weight": (rows, inputs) for name, rows in outputs.items()}
    yield TensorRule(f"{key}.weight", dict(weights), "rows", interleave)
    if bias:
        yield TensorRule(f"{key}.bias", {f"{name}.bias": (rows,) for name, rows in outputs.items()}, "rows", interleave)


def row_parallel_rules(key: str, module: str, outputs: int, inputs: int, bias: bool = False) -> Iterator[TensorRule]:
    yield TensorRule(f"{key}.weight", {f"{module}.weight": (outputs, inputs)}, "columns")
    if bias:
        yield TensorRule(f"{key}.bias", {f"{module}.bias": (outputs,)})
