"""What the rest of rlcore asks of a kind of layer.

A decoder layer has two sublayers, and adds `sublayer(RMSNorm(x))` to the residual stream for each. The first is a
`Mixer`, such as attention, which carries information between tokens. The second is a `FeedForward`, which treats each
token alone. A kind is a frozen dataclass that derives from one of the two, and holds its own sizes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeVar

from rlcore.core.layout import Layout
from rlcore.kernels.cases import Case
from rlcore.layers.tensors import LAYERS, Shape, TensorRule

if TYPE_CHECKING:
    from rlcore.layers.decoding import Forward, Weights
    from rlcore.layers.training import Modules, SublayerSpec

Value = TypeVar("Value")


class SplitSize(NamedTuple):
    """A size of a layer, such as its number of heads, that a degree of parallelism must divide."""

    degree: Literal["tp", "cp", "ep", "expert_tp"]  # which degree; for `cp`, it must divide size / TP
    size: int  # the number to divide
    name: str  # what error messages call it, such as "attention heads"
    may_replicate: bool = False  # whether TP may also be a multiple of `size`; several ranks then share a head
    channels: int = 1
    """The width of one such head. The trainer needs the ranks that share a head to split its channels evenly."""

    def allows(self, degree: int) -> bool:
        """Whether the trainer can use this degree."""
        is_replicated = self.may_replicate and degree % self.size == 0
        return self.size * (self.channels if is_replicated else 1) % degree == 0


@dataclass(frozen=True, kw_only=True)
class MicroBatchShape:
    """The micro-batch for which the planner estimates activations. Each of its groups is a prompt with its replies."""

    groups: int  # the number of groups
    samples: int  # the replies in each group
    prompt: int  # the tokens of a prompt
    reply: int  # the tokens of a reply
    layout: Layout  # how the model is split over ranks
    itemsize: int  # the bytes of one number in the model's dtype
    hidden_bytes: float  # the bytes of one token's hidden state on one rank
    has_lora: bool  # with LoRA, the model's own weights get no gradient

    @property
    def pack_tokens(self) -> int:
        """The tokens of the whole micro-batch. Each prompt counts once."""
        return self.groups * (self.prompt + self.samples * self.reply)

    @property
    def tokens(self) -> int:
        """The tokens on one CP rank."""
        return -(-self.pack_tokens // self.layout.cp)

    def gathered(self, channels: float) -> float:
        """The bytes that a CP rank needs to gather this many channels of every token; 0 without CP."""
        return self.pack_tokens * channels * self.itemsize if self.layout.cp > 1 else 0

    @property
    def context(self) -> int:
        """The tokens of a prompt with one reply."""
        return self.prompt + self.reply


class Activations(NamedTuple):
    """A sublayer's activations, in bytes on one rank for one micro-batch. The planner adds those of the norms."""

    kept: float  # what is kept from the forward pass until the backward pass
    working: float = 0  # what is needed on top of that, only while the sublayer runs
    recomputable: float = 0  # the part of `kept` that selective recompute does not keep


class CacheShape(NamedTuple):
    """The shape of what the built-in engine caches for one layer."""

    per_token: tuple[int, int, int] = (0, 0, 0)
    """(parts, heads, width) for each token, in the model's dtype. Keys and values are 2 parts."""
    per_sequence: Shape = (0,)  # the shape of a recurrent state, in fp32


@dataclass(kw_only=True)
class SharedByLayers:
    """An input of all layers of one forward pass."""

    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """The first layer that asks for `key` computes it, and the others reuse it: a mask, or RoPE's tables."""
        if key not in self._derived:
            self._derived[key] = compute()
        value: Value = self._derived[key]
        return value


@dataclass(frozen=True, kw_only=True)
class Sublayer(ABC):
    # Megatron's key for the norm before it. It is named after the linear layer that Transformer Engine fuses it into.
    norm_key: ClassVar[str]
    vllm_cpu_caches_prefixes: ClassVar[bool] = True  # else vLLM cannot report routes on CPUs

    hidden: int
    output_norm: bool = False  # it norms its output, before that joins the residual stream

    @abstractmethod
    def tensors(self) -> Iterator[TensorRule]:
        """Its weights, without the norm before it. The Hugging Face names are relative to the layer."""

    @abstractmethod
    def split_sizes(self) -> list[SplitSize]:
        """What it demands of a layout."""

    @abstractmethod
    def flops(self, tokens: int, attended: int) -> int:
        """Of a forward pass over `tokens` positions, which make `attended` query-key pairs under a causal mask."""

    @abstractmethod
    def gpu_activations(self, batch: MicroBatchShape) -> Activations:
        """With the fused passes."""

    def cpu_activations(self, batch: MicroBatchShape) -> Activations:
        return self.gpu_activations(batch)

    @property
    def segment_tokens(self) -> int:
        """What it keeps for each segment of a forest, as the number of tokens for which it keeps as much."""
        return 0

    def table_bytes(self, batch: MicroBatchShape) -> dict[Hashable, float]:
        """What it keeps on a GPU through `SharedByLayers.cached`. Layers with the same key count it once."""
        return {}

    @abstractmethod
    def megatron_spec(self, modules: "Modules") -> "SublayerSpec":
        """Import the training code inside this method, so that only ranks load Megatron."""

    @abstractmethod
    def decoder(self, weights: "Weights") -> "Forward":
        """Its forward pass in the built-in engine, on the weights of one layer."""

    def kernel_cases(self, layout: Layout) -> list[Case]:
        """The passes of `rlcore.kernels` that it runs on a rank, apart from its norms. A run checks them first."""
        return []

    def decoding_cases(self) -> list[Case]:
        """Further passes, which only its decode step runs."""
        return []

    def megatron_settings(self) -> dict[str, Any]:
        """Fields of Megatron's `TransformerConfig`, which all layers share."""
        return {}

    def vllm_cpu_obstacle(self) -> str | None:
        """Why vLLM cannot run it on CPUs."""
        return None

    def vllm_correction(self) -> AbstractContextManager[None]:
        """vLLM's engine is built inside this, which makes its layer compute the same as this one."""
        return nullcontext()

    def tiny_config(self) -> dict[str, Any]:
        """Fields of config.json that shrink it for `rlcore rehearse`, beyond the sizes that every decoder has."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Mixer(Sublayer):
    """The base class of a layer's first sublayer, such as attention, which carries information between tokens."""

    norm_key: ClassVar[str] = LAYERS + "self_attention.linear_qkv.layer_norm_weight"
    """Megatron's key for the weight of the norm before this sublayer."""
    splits_context: ClassVar[bool] = False
    """Whether it supports CP. Its module must then reach other tokens through `PackStructure.context`."""

    @property
    @abstractmethod
    def layer_type(self) -> str:
        """Its name in the `layer_types` of a config.json."""

    @abstractmethod
    def cache_shape(self, tp: int = 1) -> CacheShape:
        """What it caches on one rank of an engine with this TP."""

    def gathered_channels(self, layout: Layout) -> float:
        """The channels that a CP rank needs of each token of the micro-batch, such as those of its keys and values."""
        return 2 * self.hidden / layout.tp


@dataclass(frozen=True, kw_only=True)
class FeedForward(Sublayer):
    """The base class of a layer's second sublayer, such as an MLP, which treats each token alone."""

    norm_key: ClassVar[str] = LAYERS + "mlp.linear_fc1.layer_norm_weight"
    """Megatron's key for the weight of the norm before this sublayer."""

    experts: int = 0  # the number of routed experts, which expert parallelism spreads over ranks
    experts_per_token: int = 0  # how many of them each token goes to


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward
