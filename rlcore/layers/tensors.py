"""Tensor rules: how Hugging Face tensors make up one of Megatron's, and how tensor parallelism splits it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from typing import Literal

LAYERS = "decoder.layers."  # Megatron's key for any tensor of a layer begins with this
OUTPUT_NORM = ".post_layernorm.weight"  # follows the key of a linear layer whose output is normed

# Megatron's keys for the tensors outside the layers.
EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
OUTPUT = "output_layer.weight"
VALUE_HEAD = "value_head.weight"

Shape = tuple[int, ...]
Index = tuple[int, ...]  # picks one of a rule's tensors: (), (layer,), (expert,) or (layer, expert)


@dataclass(frozen=True)
class TensorRule:
    """How one Megatron tensor is made: its Hugging Face tensors, the *sources*, are joined along their first axis.

    One rule covers the same tensor in all layers and experts that have it.
    """

    key: str  # the tensor's key in Megatron's sharded state dict
    sources: dict[str, Shape]  # each source's name and shape; a name may contain `{layer}` and `{expert}`
    split: Literal["replicated", "rows", "columns", "vocabulary"] = "replicated"
    """How TP splits it. `rows` splits each source evenly; `vocabulary` first pads the rows to a multiple of TP."""
    interleave: int = 1  # the sources alternate this many times; q, k and v alternate once for each KV head
    layers: Sequence[int] = ()  # the numbers of the layers that have the tensor
    experts: int = 0  # the number of experts, if each has its own tensor
    sections: tuple[int, ...] = ()
    """If the first source is itself fused, the rows of each of its sections. They alternate like separate sources."""
    linear: Literal["plain", "transposed"] | None = None
    """Set it for a weight that LoRA can adapt. `transposed` means that the weight is stored as [in, out]."""
    stacked: str | None = None  # the name under which some checkpoints store all sources of all experts as one tensor
    fixed: bool = False  # if true, it is never trained, and stays in fp32 whatever the model's dtype

    @property
    def shape(self) -> Shape:
        """The shape of the joined tensor."""
        shapes = list(self.sources.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def indices(self) -> Iterator[Index]:
        """An index for each tensor that the rule covers: `()`, `(layer,)`, `(expert,)` or `(layer, expert)`."""
        return product(*filter(None, [self.layers, range(self.experts)]))

    def hf_name(self, template: str, index: Index) -> str:
        """Fill in `{layer}` and `{expert}` in a source's name, or in `stacked`."""
        axes = [name for name, size in [("layer", self.layers), ("expert", self.experts)] if size]
        return template.format(**dict(zip(axes, index, strict=True)))

    def hf_shapes(self) -> dict[str, Shape]:
        """The shape of every source in every layer and expert, by its full name."""
        return {self.hf_name(name, index): shape for index in self.indices() for name, shape in self.sources.items()}

    def runs(self) -> Iterator[tuple[int, str, range, range]]:
        """The Megatron tensor's blocks of rows, in order.

        Each is (the round of interleaving, the source's name, the rows in the source, the rows in the Megatron tensor).
        """
        parts = [(name, range(shape[0])) for name, shape in self.sources.items()]
        if self.sections:
            parts[:1] = [(parts[0][0], range(*ends)) for ends in pairwise(accumulate(self.sections, initial=0))]
        offset = 0
        for turn, (name, rows) in product(range(self.interleave), parts):
            length = len(rows) // self.interleave
            yield turn, name, rows[turn * length : (turn + 1) * length], range(offset, offset + length)
            offset += length


def norm_rule(key: str, module: str, size: int) -> TensorRule:
    """The rule for a norm's weight. `key` is Megatron's, and `module` is the Hugging Face module."""
    return TensorRule(key, {f"{module}.weight": (size,)})


def column_parallel_rules(
    key: str, outputs: dict[str, int], inputs: int, bias: bool = False, interleave: int = 1
) -> Iterator[TensorRule]:
    """The rules for a linear layer whose outputs TP splits.

    It may fuse several Hugging Face modules. `outputs` gives each module's name and width.
    """
    weights = {f"{name}.weight": (rows, inputs) for name, rows in outputs.items()}
    yield TensorRule(f"{key}.weight", dict(weights), "rows", interleave, linear="plain")
    if bias:
        yield TensorRule(f"{key}.bias", {f"{name}.bias": (rows,) for name, rows in outputs.items()}, "rows", interleave)


def row_parallel_rules(key: str, module: str, outputs: int, inputs: int, bias: bool = False) -> Iterator[TensorRule]:
    """The rules for a linear layer whose inputs TP splits."""
    yield TensorRule(f"{key}.weight", {f"{module}.weight": (outputs, inputs)}, "columns", linear="plain")
    if bias:
        yield TensorRule(f"{key}.bias", {f"{module}.bias": (outputs,)})
