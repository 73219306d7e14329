"""Which linear layers have a LoRA adapter, and how the adapter's tensors are split."""

from dataclasses import dataclass, replace

from rlcore.config.schema.models import LoraConfig
from rlcore.core.errors import UserError, suggest
from rlcore.families.architecture import Architecture
from rlcore.families.slice_map import SliceMap
from rlcore.layers.tensors import TensorRule

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class Target:
    """One Hugging Face linear layer. Megatron may have fused it with others, but it has an adapter of its own."""

    fused: TensorRule
    part: int  # its place among the fused layer's sources

    @property
    def module(self) -> str:
        return list(self.fused.sources)[self.part].removesuffix(".weight")

    def factors(self, rank: int) -> tuple[TensorRule, TensorRule]:
        """A [rank, inputs] and B [outputs, rank]. TP splits the one that has the weight's split axis."""
        fused, key = self.fused, f"{self.fused.key.removesuffix('.weight')}.adapters.{self.part}"
        outputs, inputs = fused.sources[f"{self.module}.weight"][:: -1 if fused.linear == "transposed" else 1]
        like = replace(fused, interleave=1, sections=(), stacked=None, linear="plain")
        a = replace(like, key=f"{key}.a", sources={f"{self.module}.lora_A.weight": (rank, inputs)})
        b = replace(like, key=f"{key}.b", sources={f"{self.module}.lora_B.weight": (outputs, rank)})
        if fused.sections and self.part == 0:  # B's rows are in the order of the weight's
            b = replace(b, interleave=fused.interleave, sections=fused.sections)
        by_rows = fused.split == "rows"
        return (replace(a, split="replicated"), b) if by_rows else (a, replace(b, split="replicated"))


@dataclass(frozen=True)
class Lora:
    model: Architecture
    rank: int
    alpha: float
    targets: tuple[Target, ...]
    names: tuple[str, ...]  # PEFT's `target_modules` for those targets

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def slice_map(self) -> SliceMap:
        return SliceMap(self.model, [rule for target in self.targets for rule in target.factors(self.rank)])


def lora_for(config: LoraConfig, model: Architecture) -> Lora | None:
    """As in PEFT, a target is the end of a module's name, such as q_proj or self_attn.q_proj."""
    if not config.rank:
        return None
    linears = [Target(rule, part) for rule in model.tensor_rules() if rule.linear for part in range(len(rule.sources))]

    def matches(linear: Target, name: str) -> bool:
        return name == ALL_LINEAR or linear.module.endswith(f".{name}")

    short_names = list(dict.fromkeys(linear.module.rpartition(".")[2] for linear in linears))
    for name in config.targets:
        if not any(matches(linear, name) for linear in linears):
            known = [*short_names, ALL_LINEAR]
            raise UserError(
                f"model.lora.targets: {name} matches no linear layer of the decoder's layers; {suggest(name, known)}"
            )
    targets = tuple(linear for linear in linears if any(matches(linear, name) for name in config.targets))
    # A pipeline stage without anything to train could not join the optimizer's collectives.
    if bare := set(range(len(model.decoder_layers))).difference(*(target.fused.layers for target in targets)):
        raise UserError(
            f"model.lora.targets={config.targets} leaves layer {min(bare)} without an adapter; add a target"
        )
    names = short_names if ALL_LINEAR in config.targets else config.targets
    return Lora(model, config.rank, config.alpha or 2.0 * config.rank, targets, tuple(names))
