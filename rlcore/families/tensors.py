"""How an architecture's Hugging Face tensors make up Megatron's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

from rlcore.families.architecture import Architecture

# Megatron's keys. A norm is named after the linear layer that Transformer Engine fuses it into.
EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
OUTPUT = "output_layer.weight"
VALUE_HEAD = "value_head.weight"
LAYERS = "decoder.layers."
QKV = LAYERS + "self_attention.linear_qkv"
QUERY_NORM = LAYERS + "self_attention.q_layernorm.weight"
KEY_NORM = LAYERS + "self_attention.k_layernorm.weight"
ATTENTION_OUT = LAYERS + "self_attention.linear_proj"
GATE_UP = LAYERS + "mlp.linear_fc1"
DOWN = LAYERS + "mlp.linear_fc2"
ROUTER = LAYERS + "mlp.router.weight"
EXPERT_GATE_UP = LAYERS + "mlp.experts.experts.linear_fc1"
EXPERT_DOWN = LAYERS + "mlp.experts.experts.linear_fc2"
INPUT_NORM, OUTPUT_NORM = ".layer_norm_weight", ".post_layernorm.weight"  # after the key of a linear layer

Shape = tuple[int, ...]
Index = tuple[int, ...]  # of one of a rule's tensors: (), (layer,) or (layer, expert)


@dataclass(frozen=True)
class TensorRule:
    """A Megatron tensor: Hugging Face tensors joined along their first axis. Each layer or expert may have one."""

    key: str  # in Megatron's sharded state dict
    sources: dict[str, Shape]  # by name, which may hold {layer} and {expert}
    # How TP splits it. "rows" splits each source alike; "vocabulary" first pads the rows to a multiple of TP.
    split: Literal["replicated", "rows", "columns", "vocabulary"] = "replicated"
    interleave: int = 1  # the sources alternate this many times: q, k and v do so once per KV head
    layers: Sequence[int] = ()
    experts: int = 0

    @property
    def shape(self) -> Shape:
        shapes = list(self.sources.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def is_linear(self) -> bool:
        """It is the weight of a linear layer of the attention, the MLP or an expert."""
        return self.split in ("rows", "columns") and self.key.endswith(".weight")

    def indices(self) -> Iterator[Index]:
        return product(*filter(None, [self.layers, range(self.experts)]))


def hf_name(template: str, index: Index) -> str:
    return template.format(**dict(zip(("layer", "expert"), index, strict=False)))


def hf_shapes(rules: Sequence[TensorRule]) -> dict[str, Shape]:
    return {
        hf_name(name, index): shape
        for rule in rules
        for index in rule.indices()
        for name, shape in rule.sources.items()
    }


def tensor_rules(model: Architecture) -> list[TensorRule]:
    names, table = model.names, (model.vocab, model.hidden)
    rules = [
        TensorRule(EMBEDDING, {f"{names.embedding}.weight": table}, "vocabulary"),
        *_in_layers(_attention(model), model, range(model.layers)),
        *_in_layers(_dense_mlp(model), model, model.dense_layers),
        *_in_layers(_experts(model), model, model.expert_layers),
        _norm(FINAL_NORM, names.final_norm, model.hidden),
    ]
    if model.head == "score":
        rules.append(TensorRule(VALUE_HEAD, {"score.weight": (1, model.hidden)}))
    elif model.head == "logits" and not model.tied:
        rules.append(TensorRule(OUTPUT, {f"{names.head}.weight": table}, "vocabulary"))
    return rules


def _in_layers(rules: Iterator[TensorRule], model: Architecture, layers: Sequence[int]) -> Iterator[TensorRule]:
    for rule in rules if layers else ():
        sources = {f"{model.names.layer}.{name}": shape for name, shape in rule.sources.items()}
        yield replace(rule, sources=sources, layers=layers)


def _attention(model: Architecture) -> Iterator[TensorRule]:
    """With the norm that follows it, which dense layers and those with experts both have."""
    names, q, kv = model.names, model.heads * model.head_dim, model.kv_heads * model.head_dim
    yield _norm(QKV + INPUT_NORM, names.attention_norm, model.hidden)
    qkv = {names.query: q, names.key: kv, names.value: kv}
    yield from _column_parallel(QKV, qkv, model.hidden, model.qkv_bias, interleave=model.kv_heads)
    if model.qk_norm:
        yield _norm(QUERY_NORM, names.query_norm, model.head_dim)
        yield _norm(KEY_NORM, names.key_norm, model.head_dim)
    yield from _row_parallel(ATTENTION_OUT, names.attention_output, model.hidden, q, model.attention_output_bias)
    if model.output_norms:
        yield _norm(ATTENTION_OUT + OUTPUT_NORM, names.attention_output_norm, model.hidden)
    yield _norm(GATE_UP + INPUT_NORM, names.mlp_norm, model.hidden)


def _dense_mlp(model: Architecture) -> Iterator[TensorRule]:
    names = model.names
    yield from _column_parallel(GATE_UP, {names.gate: model.ffn, names.up: model.ffn}, model.hidden, model.mlp_bias)
    yield from _row_parallel(DOWN, names.down, model.hidden, model.ffn, model.mlp_bias)
    if model.output_norms:
        yield _norm(DOWN + OUTPUT_NORM, names.mlp_output_norm, model.hidden)


def _experts(model: Architecture) -> Iterator[TensorRule]:
    names, experts = model.names, model.experts
    assert experts
    yield TensorRule(ROUTER, {f"{names.router}.weight": (experts.count, model.hidden)})
    gate_up = {names.expert_gate: experts.ffn, names.expert_up: experts.ffn}
    for rule in [
        *_column_parallel(EXPERT_GATE_UP, gate_up, model.hidden, bias=False),
        *_row_parallel(EXPERT_DOWN, names.expert_down, model.hidden, experts.ffn, bias=False),
    ]:
        yield replace(rule, experts=experts.count)


def _norm(key: str, module: str, size: int) -> TensorRule:
    return TensorRule(key, {f"{module}.weight": (size,)})


def _column_parallel(
    key: str, outputs: dict[str, int], inputs: int, bias: bool, interleave: int = 1
) -> Iterator[TensorRule]:
    weights = {f"{name}.weight": (rows, inputs) for name, rows in outputs.items()}
    yield TensorRule(f"{key}.weight", dict(weights), "rows", interleave)
    if bias:
        yield TensorRule(f"{key}.bias", {f"{name}.bias": (rows,) for name, rows in outputs.items()}, "rows", interleave)


def _row_parallel(key: str, name: str, outputs: int, inputs: int, bias: bool) -> Iterator[TensorRule]:
    yield TensorRule(f"{key}.weight", {f"{name}.weight": (outputs, inputs)}, "columns")
    if bias:
        yield TensorRule(f"{key}.bias", {f"{name}.bias": (outputs,)})
