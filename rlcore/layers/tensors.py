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
    """A Megatron tensor: Hugging Face tensors joined along their first axis. Each layer or expert may have one."""

    key: str  # in Megatron's sharded state dict
    sources: dict[str, Shape]  # by name, which may hold {layer} and {expert}
    # How TP splits it. "rows" splits each source alike; "vocabulary" first pads the rows to a multiple of TP.
    split: Literal["replicated", "rows", "columns", "vocabulary"] = "replicated"
    interleave: int = 1  # the sources alternate this many times: q, k and v do so once per KV head
    layers: Sequence[int] = ()  # those that have the tensor
    experts: int = 0
    # The first source may itself be joined from sections with these numbers of rows. Each takes its own turns.
    sections: tuple[int, ...] = ()
    linear: Literal["plain", "transposed"] | None = None  # a weight that LoRA can adapt; transposed is [in, out]
    stacked: str | None = None  # the name under which some checkpoints store all sources of all experts as one tensor
    fixed: bool = False  # it is never trained, and stays in fp32 whatever the model's dtype

    @property
    def shape(self) -> Shape:
        shapes = list(self.sources.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    def indices(self) -> Iterator[Index]:
        return product(*filter(None, [self.layers, range(self.experts)]))

    def hf_name(self, template: str, index: Index) -> str:
        """Fills in a source's name, or `stacked`."""
        axes = [name for name, size in [("layer", self.layers), ("expert", self.experts)] if size]
        return template.format(**dict(zip(axes, index, strict=True)))

    def hf_shapes(self) -> dict[str, Shape]:
        """The sources of all its layers and experts, by their names."""
        return {self.hf_name(name, index): shape for index in self.indices() for name, shape in self.sources.items()}

    def runs(self) -> Iterator[tuple[int, str, range, range]]:
        """(turn, source, its rows, the Megatron tensor's rows), in the order of the latter."""
        parts = [(name, range(shape[0])) for name, shape in self.sources.items()]
        if self.sections:
            parts[:1] = [(parts[0][0], range(*ends)) for ends in pairwise(accumulate(self.sections, initial=0))]
        offset = 0
        for turn, (name, rows) in product(range(self.interleave), parts):
            length = len(rows) // self.interleave
            yield turn, name, rows[turn * length : (turn + 1) * length], range(offset, offset + length)
            offset += length


def norm_rule(key: str, module: str, size: int) -> TensorRule:
    return TensorRule(key, {f"{module}.weight": (size,)})


def column_parallel_rules(
    key: str, outputs: dict[str, int], inputs: int, bias: bool = False, interleave: int = 1
) -> Iterator[TensorRule]:
    """One linear layer that fuses several Hugging Face modules. `outputs` gives each module's width."""
    weights = {f"{name}.weight": (rows, inputs) for name, rows in outputs.items()}
    yield TensorRule(f"{key}.weight", dict(weights), "rows", interleave, linear="plain")
    if bias:
        yield TensorRule(f"{key}.bias", {f"{name}.bias": (rows,) for name, rows in outputs.items()}, "rows", interleave)


def row_parallel_rules(key: str, module: str, outputs: int, inputs: int, bias: bool = False) -> Iterator[TensorRule]:
    yield TensorRule(f"{key}.weight", {f"{module}.weight": (outputs, inputs)}, "columns", linear="plain")
    if bias:
        yield TensorRule(f"{key}.bias", {f"{module}.bias": (outputs,)})
