"""What a family declares: the decoder's sizes and parts, and what its checkpoints call them."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cached_property
from typing import Any, ClassVar, Literal

from rlcore.core.layout import Layout
from rlcore.kernels.cases import Activation, Case, Linear, Logits, Norm, Product
from rlcore.layers.gated_mlp.kind import GatedMlp, MlpNames
from rlcore.layers.kind import CacheShape, FeedForward, Layer, Mixer, SplitSize, Sublayer
from rlcore.layers.mixture_of_experts.kind import ExpertNames, MixtureOfExperts, SigmoidRouting
from rlcore.layers.rope import Rope
from rlcore.layers.softmax_attention.kind import AttentionNames, SoftmaxAttention
from rlcore.layers.tensors import EMBEDDING, FINAL_NORM, OUTPUT, VALUE_HEAD, TensorRule, norm_rule

# vLLM's CPU kernels take these, and every degree of parallelism can be 2.
_TINY_SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Attention:
    """The settings of attention that may differ from layer to layer."""

    rope: Rope  # the rotary position embedding, as `read_rope` returns it
    window: int | None = None  # a sliding window: a token sees this many positions, its own included


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts: a router sends each token to `per_token` of `count` gated MLPs."""

    count: int  # the routed experts in each layer
    per_token: int  # how many of them each token goes to
    ffn: int  # the inner width of one expert
    renormalize: bool  # whether the chosen experts' probabilities are scaled to a sum of 1
    layers: tuple[int, ...]  # the numbers of the layers with experts; the others have a dense MLP
    sigmoid: SigmoidRouting | None = None  # set it for a router that uses a sigmoid in place of a softmax
    shared_ffn: int = 0  # the inner width of a shared expert, which every token goes through; 0 for none
    shared_gate: bool = False  # whether a sigmoid gate scales the shared expert's output
    takes_adapters: bool = True  # whether LoRA may adapt the routed experts


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """The names of the modules in a Hugging Face checkpoint. The defaults follow Llama's.

    The names from `attention_norm` on are relative to `layer`.
    """

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layer: str = "model.layers.{layer}"
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    attention_output: str = "self_attn.o_proj"
    attention_output_norm: str = "post_attention_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    mlp_output_norm: str = "post_feedforward_layernorm"
    router: str = "mlp.gate"
    expert_gate: str = "mlp.experts.{expert}.gate_proj"
    expert_up: str = "mlp.experts.{expert}.up_proj"
    expert_down: str = "mlp.experts.{expert}.down_proj"
    shared_expert: str = "mlp.shared_experts"  # the module with its gate_proj, up_proj and down_proj
    shared_expert_gate: str = "mlp.shared_expert_gate"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What a family returns: the sizes and parts of a pre-norm decoder with RMSNorm.

    The fields describe the usual layer: softmax attention, and a gated MLP or a mixture of experts. A layer of any
    other kind goes into `mixers` or `feed_forwards`, and needs no new field. The attributes from `layers` on are
    computed from the fields.
    """

    implementation: ClassVar[str] = "family"  # its name in `model.implementation`

    hidden: int  # the width of the hidden states
    heads: int  # the number of query heads
    kv_heads: int  # the number of key-value heads
    head_dim: int  # the width of one head
    ffn: int  # the inner width of a dense MLP
    vocab: int  # the number of rows in the embedding
    context: int  # the longest sequence, in tokens
    norm_eps: float  # RMSNorm's epsilon
    attention: tuple[Attention, ...]  # each layer's RoPE and sliding window
    tied: bool  # whether the output head shares the embedding's weights
    padding_id: int | None  # as in transformers, this token's embedding gets no gradient from being looked up
    qkv_bias: bool = False  # whether the query, key and value projections have biases
    attention_output_bias: bool = False  # whether the attention's output projection has a bias
    mlp_bias: bool = False  # whether a dense MLP's projections have biases
    qk_norm: bool = False  # each head's query and key are normed before RoPE
    attention_gate: bool = False  # the query's projection also gives a sigmoid gate for each head's output
    output_norms: bool = False  # the outputs of the attention and the MLP are normed before they join the residual
    zero_centered_norms: bool = False  # a norm multiplies by 1 + its weight
    activation: Activation = "silu"  # the activation of the MLPs' gates
    embedding_scale: float = 1.0  # the embeddings are multiplied by this
    attention_scale: float | None = None  # scales the attention scores; None is `head_dim ** -0.5`
    experts: Experts | None = None  # none for a dense model
    names: TensorNames = TensorNames()  # what the checkpoint calls the modules
    unused_tensors: tuple[str, ...] = ("*.rotary_emb.inv_freq",)  # glob patterns of stored tensors that are not needed
    mixers: Mapping[int, Mixer] = field(default_factory=dict, hash=False)
    """Mixers that replace the usual attention, by the layer's number."""
    feed_forwards: Mapping[int, FeedForward] = field(default_factory=dict, hash=False)
    """Feed-forwards that replace the usual MLP or experts, by the layer's number."""
    head: Literal["logits", "score", "new score"] = "logits"
    """Set by rlcore. `score` is a head with one number per token, and `new score` is one that starts at 0."""
    text_config: dict[str, Any] | None = field(default=None, hash=False)
    """Set for a multimodal model: the config of its text model."""

    @property
    def layers(self) -> int:
        """The number of layers."""
        return len(self.attention)

    @property
    def scalar(self) -> bool:
        """Whether the head gives one number per token, as a critic's or a reward model's does."""
        return self.head != "logits"

    @property
    def shares_prefixes(self) -> bool:
        """Whether sequences with a common prefix can share its computation. Otherwise each runs alone."""
        return True

    @cached_property
    def chain_tokens(self) -> int:
        """The tokens that each further chain of a tree counts as in a micro-batch. It adds about two segments."""
        return 2 * max((sublayer.segment_tokens for sublayer in self.sublayers), default=0)

    @property
    def context_parallel_obstacle(self) -> str | None:
        """Why the model cannot use context parallelism; None if it can."""
        kinds = (type(layer.mixer) for layer in self.decoder_layers if not layer.mixer.splits_context)
        return next((f"its {kind.__name__} layers do not declare `splits_context`" for kind in kinds), None)

    @property
    def sharding_obstacle(self) -> str | None:
        """Why the model cannot use sharded parameters; None if it can."""
        return None

    @property
    def description(self) -> str:
        """How the model is implemented, in words for the first lines of a run."""
        return "a family of rlcore, on Megatron's layers"

    @property
    def softmax_scale(self) -> float:
        """`attention_scale`, or its default."""
        return self.attention_scale or float(self.head_dim**-0.5)

    @cached_property
    def decoder_layers(self) -> tuple[Layer, ...]:
        """Each layer's mixer and feed-forward. Code outside the families uses these, and not the fields above."""
        return tuple(
            Layer(
                self.mixers.get(layer) or self._softmax_attention(layer),
                self.feed_forwards.get(layer) or self._feed_forward(layer),
            )
            for layer in range(self.layers)
        )

    @cached_property
    def distinct_layers(self) -> dict[Layer, set[int]]:
        """Each distinct layer, with the numbers of the layers that are equal to it."""
        found: dict[Layer, set[int]] = {}
        for number, layer in enumerate(self.decoder_layers):
            found.setdefault(layer, set()).add(number)
        return found

    @cached_property
    def sublayers(self) -> dict[Sublayer, tuple[int, ...]]:
        """Each distinct sublayer, with the numbers of its layers. Mixers come first, and experts last."""
        mixers = [(number, layer.mixer) for number, layer in enumerate(self.decoder_layers)]
        feed_forwards = [(number, layer.feed_forward) for number, layer in enumerate(self.decoder_layers)]
        found: dict[Sublayer, tuple[int, ...]] = {}
        for number, sublayer in [*mixers, *sorted(feed_forwards, key=lambda pair: pair[1].experts)]:
            found[sublayer] = (*found.get(sublayer, ()), number)
        return found

    @cached_property
    def expert_layers(self) -> tuple[int, ...]:
        """The numbers of the layers with experts."""
        return tuple(number for number, layer in enumerate(self.decoder_layers) if layer.feed_forward.experts)

    @property
    def dense_layers(self) -> tuple[int, ...]:
        """The numbers of the layers without experts."""
        return tuple(layer for layer in range(self.layers) if layer not in self.expert_layers)

    def tensor_rules(self) -> list[TensorRule]:
        """One rule for each distinct tensor, with all the layers that have it."""
        names, table = self.names, (self.vocab, self.hidden)
        rules = [
            TensorRule(EMBEDDING, {f"{names.embedding}.weight": table}, "vocabulary"),
            *self._layer_rules,
            norm_rule(FINAL_NORM, names.final_norm, self.hidden),
        ]
        if self.head == "score":
            rules.append(TensorRule(VALUE_HEAD, {"score.weight": (1, self.hidden)}))
        elif self.head == "logits" and not self.tied:
            rules.append(TensorRule(OUTPUT, {f"{names.head}.weight": table}, "vocabulary"))
        return rules

    @property
    def head_keys(self) -> tuple[str, ...]:
        """The `TensorRule` keys of a language model's head: its weight, and its bias if it has one."""
        return (EMBEDDING if self.tied else OUTPUT,)

    def own_name(self, stored: str) -> str:
        """The slice map's name for a tensor in the checkpoint. It lacks a multimodal checkpoint's prefix."""
        return text_model_name(stored) if self.text_config else stored

    def saved_name(self, own: str) -> str:
        """The name under which transformers saves a tensor of the slice map. vLLM's loaders expect that name."""
        return own

    def is_unused(self, name: str) -> bool:
        """Whether training does not need this tensor. `name` is as `own_name` returns it."""
        return any(fnmatch(name, pattern) for pattern in self.unused_tensors)

    def shrunk_config(self, config: dict[str, Any], layers: int) -> dict[str, Any]:
        """The config of a tiny model with the same vocabulary, context, RoPE and kinds of layer.

        For a multimodal model, it describes only the text model.
        """
        small = (self.text_config or config) | _TINY_SIZES | {"head_dim": 32, "num_hidden_layers": layers}
        small |= {name: config[name] for name in ("eos_token_id",) if name in config}
        types = sorted({layer.mixer.layer_type for layer in self.decoder_layers})
        if len(types) > 1 or small.get("layer_types"):
            small["layer_types"] = [types[layer % len(types)] for layer in range(layers)]
        elif "max_window_layers" in small and types == ["full_attention"]:
            small["max_window_layers"] = layers
        if self.experts and self.experts.sigmoid:
            small["first_k_dense_replace"] = int(bool(self.dense_layers))
        elif self.expert_layers:
            small.pop("num_local_experts", None)  # another spelling of num_experts
            small |= {"decoder_sparse_step": 1, "mlp_only_layers": [0] if self.dense_layers else []}
        for sublayer in self.sublayers:
            small |= sublayer.tiny_config()
        return small

    def split_sizes(self) -> list[SplitSize]:
        """The sizes that a layout must divide, such as the number of heads."""
        return list(dict.fromkeys(size for sublayer in self.sublayers for size in sublayer.split_sizes()))

    def kernel_cases(self, layout: Layout) -> list[Case]:
        """The kernels that a rank of this layout runs, with their sizes."""
        of_layers = (case for sublayer in self.sublayers for case in sublayer.kernel_cases(layout))
        return [Norm(self.hidden), *dict.fromkeys(of_layers), Logits(), Linear(), Product()]

    def kv_bytes(self, itemsize: int, tp: int = 1) -> int:
        """The bytes of cache for one token on one engine rank. It is at least 1, so that you can divide by it."""
        return max(1, itemsize * sum(count * math.prod(shape.per_token) for count, shape in self._caches(tp)))

    def recurrent_bytes(self, tp: int = 1) -> int:
        """The bytes of one sequence's recurrent state on one engine rank. They do not grow with its length."""
        return 4 * sum(count * math.prod(shape.per_sequence) for count, shape in self._caches(tp))

    def _caches(self, tp: int) -> list[tuple[int, CacheShape]]:
        return [(len(numbers), layer.mixer.cache_shape(tp)) for layer, numbers in self.distinct_layers.items()]

    def padded_vocab(self, tp: int) -> int:
        """The vocabulary's size, rounded up to a multiple of `tp`."""
        return math.ceil(self.vocab / tp) * tp

    def forward_flops(self, tokens: int, attended: int, scored: int) -> int:
        """The FLOPs of a pass over `tokens` positions, with `attended` query-key pairs and `scored` rows of logits."""
        head = 2 * scored * self.hidden * (1 if self.scalar else self.vocab)
        return head + sum(len(layers) * kind.flops(tokens, attended) for kind, layers in self.sublayers.items())

    @cached_property
    def _layer_rules(self) -> list[TensorRule]:
        names = self.names
        rules: list[TensorRule] = []
        layers: dict[int, list[int]] = defaultdict(list)  # by the rule's place in `rules`
        for sublayer, numbers in self.sublayers.items():
            norm = names.attention_norm if isinstance(sublayer, Mixer) else names.mlp_norm
            for rule in [norm_rule(sublayer.norm_key, norm, self.hidden), *sublayer.tensors()]:
                sources = {f"{names.layer}.{name}": shape for name, shape in rule.sources.items()}
                rule = replace(rule, sources=sources, stacked=rule.stacked and f"{names.layer}.{rule.stacked}")
                if rule not in rules:
                    rules.append(rule)
                layers[rules.index(rule)] += numbers
        return [replace(rule, layers=tuple(sorted(layers[place]))) for place, rule in enumerate(rules)]

    def _softmax_attention(self, layer: int) -> SoftmaxAttention:
        names = self.names
        return SoftmaxAttention(
            hidden=self.hidden,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rope=self.attention[layer].rope,
            window=self.attention[layer].window,
            scale=self.softmax_scale,
            qkv_bias=self.qkv_bias,
            output_bias=self.attention_output_bias,
            qk_norm=self.qk_norm,
            gated=self.attention_gate,
            output_norm=self.output_norms,
            names=AttentionNames(
                query=names.query,
                key=names.key,
                value=names.value,
                query_norm=names.query_norm,
                key_norm=names.key_norm,
                output=names.attention_output,
                output_norm=names.attention_output_norm,
            ),
        )

    def _feed_forward(self, layer: int) -> FeedForward:
        names, experts = self.names, self.experts
        if experts and layer in experts.layers:
            return MixtureOfExperts(
                hidden=self.hidden,
                experts=experts.count,
                experts_per_token=experts.per_token,
                ffn=experts.ffn,
                activation=self.activation,
                renormalize=experts.renormalize,
                sigmoid=experts.sigmoid,
                shared_ffn=experts.shared_ffn,
                shared_gate=experts.shared_gate,
                takes_adapters=experts.takes_adapters,
                names=ExpertNames(
                    router=names.router,
                    gate=names.expert_gate,
                    up=names.expert_up,
                    down=names.expert_down,
                    shared=names.shared_expert,
                    shared_gate=names.shared_expert_gate,
                ),
            )
        return GatedMlp(
            hidden=self.hidden,
            ffn=self.ffn,
            activation=self.activation,
            bias=self.mlp_bias,
            output_norm=self.output_norms,
            names=MlpNames(names.gate, names.up, names.down, names.mlp_output_norm),
        )


def text_model_name(stored: str) -> str:
    """A multimodal checkpoint's tensor by its name in the text model alone. transformers nests that in several ways."""
    return re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", stored).replace("model.lm_head.", "lm_head.")


def multimodal_name(name: str) -> str:
    """The opposite: its path once transformers has loaded the whole multimodal model."""
    return name.replace("model.", "model.language_model.", 1)
