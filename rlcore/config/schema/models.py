"""The models of a run, and how they are split over devices."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from omegaconf import MISSING

from rlcore.config.setting import (
    NOT_EMPTY,
    Rule,
    above,
    at_least,
    at_most,
    block,
    needs,
    one_of,
    setting,
    shown_if,
    training_needs,
)

if TYPE_CHECKING:
    from rlcore.config.idle import KeyContext

SCALE_CANCELS = "dividing the advantages by their standard deviation cancels it"
HAS_PATH = needs(lambda at: at.block.path, "{at.parent}.path is not set")
_PIPELINED = shown_if(lambda at: at.block.pp > 1)


@dataclass(frozen=True)
class LoraConfig:
    rank: int = setting(0, at_least(0), at_most(4096), resume="fixed", basic=True)
    """The rank of the LoRA adapter. Above 0, only the adapter is trained; 0 trains the whole model."""
    alpha: float | None = setting(None, above(0))
    """LoRA's alpha: the adapter is scaled by alpha / rank. Null is twice the rank."""
    targets: list[str] = setting(["all-linear"], NOT_EMPTY, resume="fixed")
    """The linear layers that get an adapter, by name, such as `q_proj`. `all-linear` is all of the decoder's."""


@dataclass(frozen=True)
class ModelConfig:
    path: str = setting(MISSING, NOT_EMPTY, names="model", basic=True)
    """The model to train: a name on the Hugging Face Hub, a Hugging Face folder, or a Megatron checkpoint."""
    revision: str | None = setting(None, NOT_EMPTY)
    """The branch, tag or commit of a model on the Hub. Null is `main`."""
    implementation: str = setting("auto", one_of("auto", "family", "transformers"), resume="fixed")
    """The code that runs the model. `family` is rlcore's implementation on Megatron's layers, and `transformers` is
    transformers' own module. `auto` takes the family if the model has one."""
    dtype: str = setting("auto", one_of("auto", "float32", "bfloat16"))
    """The type of the weights and activations. `auto` is bf16 if the hardware supports it, and otherwise fp32.
    Gradients, master weights and Adam's state are always fp32."""
    kernels: str = setting("auto", one_of("auto", "pytorch", "transformer_engine", "apex"), resume="free")
    """The library whose linear layers and optimizer run on GPUs. `auto` takes the fastest that is installed."""
    fuse: bool = setting(True, resume="free")
    """Use rlcore's fused kernels for attention, norms, activations and log-probs. They change only rounding."""
    config_overrides: dict[str, Any] = setting({})
    """Values that replace those in the model's `config.json`."""
    ignore_config_fields: list[str] = setting([], resume="free")
    """Fields of `config.json` to ignore. rlcore refuses a field that it does not know, so list those that do not change
    what the model computes."""
    chat_template: str | None = setting(None, NOT_EMPTY, names="template", multiline=True)
    """A chat template to use in place of the model's own: the Jinja text, or a file that holds it."""
    families: dict[str, str] = setting({}, names="code", passed="never", resume="free")
    """Your own model families. It maps a `model_type` to the function that describes it, as `file.py:function` or
    `package.module:function`."""
    trust_remote_code: bool = setting(False, resume="free")
    """Let transformers and vLLM run the Python files in a model's folder."""
    lora: LoraConfig = block(LoraConfig, training_needs(lambda at: at.value.rank, "model.lora.rank is 0", but=["rank"]))


@dataclass(frozen=True)
class SplitConfig:
    tp: int = setting(1, at_least(1))
    """Tensor-parallel size."""
    cp: int = setting(1, at_least(1))
    """Context-parallel size: this many ranks share the tokens of each micro-batch."""
    pp: int = setting(1, at_least(1))
    """Pipeline-parallel size: the number of pipeline stages."""
    dp: int | None = setting(None, at_least(1))
    """Data-parallel size. Null uses all GPUs, or all of torchrun's processes. On CPUs under Ray, null is 1, or as many
    as the experts and a colocated `rollout.tp` need."""
    sequence_parallel: bool = setting(False, shown_if(lambda at: at.block.tp > 1))
    """Megatron's sequence parallelism, which splits the tokens of norms and residuals over the TP ranks. It is always
    on for a model with experts."""
    stage_layers: list[int] | None = setting(None, at_least(1), _PIPELINED)
    """The number of layers in each of the `pp` x `vpp` stages, from the first layer to the last. Null splits them
    evenly, and gives any remainder to the first stages."""
    vpp: int = setting(1, at_least(1), _PIPELINED)
    """Virtual pipeline size: the number of interleaved stages on each pipeline rank."""
    ep: int = setting(1, at_least(1))
    """Expert-parallel size."""
    expert_tp: int = setting(1, at_least(1))
    """Tensor-parallel size of each expert."""
    shard_parameters: bool = False
    """Shard the weights and gradients over the DP and CP ranks, as FSDP does. Each layer is gathered when it runs."""

    @property
    def ranks_per_dp(self) -> int:
        """The ranks that work on one share of a batch."""
        return self.tp * self.cp * self.pp

    @property
    def dp_step(self) -> int:
        """DP must be a multiple of this, for the ranks of a stage to hold whole copies of the experts."""
        return math.lcm(self.tp * self.cp, self.ep * self.expert_tp) // (self.tp * self.cp)


@dataclass(frozen=True)
class ParallelConfig(SplitConfig):
    threads: int | None = setting(None, at_least(1))
    """CPU threads per rank. Null divides the physical cores among the ranks."""


@dataclass(frozen=True)
class SideModelConfig:
    """A model beside the policy."""

    path: str | None = setting(None, NOT_EMPTY, names="model")
    """The model: a name on the Hugging Face Hub, or a folder. Null is no reward model, or a critic that starts from
    `model.path`, even after an SFT warm-up."""
    revision: str | None = setting(None, NOT_EMPTY, HAS_PATH)
    """The branch, tag or commit of a model on the Hub. Null is `main`."""
    placement: str = setting("colocated", one_of("colocated", "separate"), resume="free")
    """`colocated` puts this model on the policy's devices. `separate` gives it devices of its own, which needs Ray."""
    parallel: SplitConfig = block(
        SplitConfig,
        training_needs(
            lambda at: at.block.placement == "separate",
            "a colocated model has the policy's layout; set {at.parent}.placement=separate",
        ),
        resume="free",
    )
    """How this model is split over its own devices, with `placement=separate`."""


@dataclass(frozen=True)
class TeacherConfig(SideModelConfig):
    """It is another model than the policy even where both have one path, so it says itself how it is read."""

    path: str | None = setting(None, NOT_EMPTY, names="model", basic=True)
    """The teacher model, in any form that `model.path` takes. It must have the policy's tokenizer."""
    implementation: str = setting("auto", one_of("auto", "family", "transformers"), resume="free")
    """The code that runs the teacher, with the choices of `model.implementation`. That key does not apply to a
    teacher."""
    config_overrides: dict[str, Any] = setting({})
    """Values that replace those in the teacher's `config.json`. `model.config_overrides` does not apply to a
    teacher."""


class SideModel(NamedTuple):
    key: str
    config: SideModelConfig
    whose: str  # for messages, as in "the critic's heads"
    sets: tuple[str, ...] = ()  # those of `data.sets` whose samples it reads, if the sets can have models of their own
    shared_with: tuple[str, ...] = ()  # the keys of further blocks that name it in the same way

    @property
    def keys(self) -> tuple[str, ...]:
        return self.key, *self.shared_with


NO_TEACHER = training_needs(
    lambda at: at.algorithm.has("teacher"),
    "nothing learns from it; set algorithm.name=distill, or algorithm.teacher_coef",
)


def _weight_matters(at: "KeyContext") -> bool:
    """It does unless the model's score is the whole reward, and normalizing undoes its scale."""
    has_rule = any(spec.reward or spec.is_multi_turn for spec in at.generated_sets if not spec.is_held_out)
    return has_rule or at.value < 0 or bool(at.recipe.algorithm.overlong_penalty) or not at.normalizes_rewards


@dataclass(frozen=True)
class RewardModelConfig(SideModelConfig):
    weight: float = setting(
        1.0, Rule(lambda weight: weight != 0, "must not be 0"), training_needs(_weight_matters, SCALE_CANCELS)
    )
    """A factor on the reward model's score."""
