"""An estimate of how long a model's passes over one mini-batch take, and its optimizer's step."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from rlcore.core.layout import Layout, Recomputation
from rlcore.planning.hardware import TRAINING_EXPERTS, TRAINING_LAYER, Hardware
from rlcore.planning.lengths import ReplyLengths
from rlcore.planning.memory import optimizer_bytes
from rlcore.planning.model_costs import ModelCosts
from rlcore.planning.saturation import enough_tokens
from rlcore.planning.workload import Workload

# Beside its products, a layer's forward pass reads or writes this many hidden states for a token.
_MOVED_BY_A_LAYER = 22  # in norms, residuals, RoPE and the activation
_MOVED_FOR_AN_EXPERT = 8  # in sorting the tokens, and in summing the outputs


class Passes(NamedTuple):
    """How often each part of a forward pass is paid for."""

    products: float = 1
    head: float = 1
    attention: float = 1
    elementwise: float = 1
    exchanges: float = 1  # between the ranks of TP, PP and EP
    gathers: float = 1  # of other CP ranks' keys and values
    gradients: bool = False  # the model's own weights get them

    @classmethod
    def of_an_update(cls, recompute: Recomputation, has_lora: bool) -> "Passes":
        """Attention's backward pass has 7 products to the forward pass's 2, and the head always computes twice."""
        again, products = recompute == "full", 2 if has_lora else 3
        elementwise = 3 + again + 0.5 * (recompute == "selective")
        return cls(products + again, products + 1, 4.5 + again, elementwise, 2 + again, 3 + again, not has_lora)


@dataclass(frozen=True)
class TrainingTime:
    """For one model at one layout. Times are in seconds."""

    costs: ModelCosts
    hardware: Hardware
    work: Workload
    lengths: ReplyLengths
    itemsize: int
    layout: Layout
    budget: int  # the most tokens of a micro-batch

    def passes(self, passes: Passes) -> float:
        """Over one mini-batch: the slowest stage's work, and the time in which the pipeline fills and drains."""
        layout, work, lengths, count = self.layout, self.work, self.lengths, self._microbatches
        samples = work.prompts * work.group_size / work.minibatches
        longest = lengths.longest_of(samples)
        stages = []
        for layers, has_head in {(self._layers(0), layout.pp == 1), (self._layers(layout.pp - 1), True)}:
            share = layers / self.costs.model.layers
            # Seconds for a token, by the tokens before it.
            base, head = share * self._per_token(passes), has_head * self._head(passes)
            prompt = work.prompt * (base + share * self._attention(passes, work.prompt / 2))
            in_mean, in_longest = (
                base + head + share * self._attention(passes, work.prompt + position)
                for position in (lengths.mean_position, longest / 2)
            )
            own = samples / layout.dp * (prompt / self._sharing + lengths.mean * in_mean)
            alone = prompt + longest * in_longest  # no sample is split over DP ranks or micro-batches
            weights, launches = share * self._weights(passes), share * self._launches(passes)
            usual, largest = (max(tokens + weights, launches) for tokens in (own / count, max(own / count, alone)))
            stages.append(max(count * usual, largest) + (layout.pp - 1) / layout.vpp * largest)
        return max(stages)

    def optimizer_step(self, trained_share: float, *, is_offloaded: bool, behind: float) -> float:
        """With the sum of the gradients over DP and the gathering of the new weights, which hide `behind` a pass.

        `trained_share` is the part of the weights that is trained, which is small with LoRA.
        """
        layout, gpu, (dense, experts) = self.layout, self.hardware, self._held
        share = trained_share / layout.pp
        state = share * optimizer_bytes(self.itemsize) * (dense / layout.copies + experts / layout.expert_copies)
        adam = gpu.over_pcie(2 * state) if is_offloaded else gpu.reading(3 * state)
        exchange = 0 if layout.shard_parameters else share * self._among_copies(4 + self.itemsize)
        return adam + max(0, exchange - behind / self._microbatches)

    @cached_property
    def _typical(self) -> tuple[int, int]:
        work, enough = replace(self.work, reply=math.ceil(self.lengths.mean)), enough_tokens("cuda", 2, self.layout)
        batches = work.microbatches(self.layout, self.budget, enough)
        return batches.count, batches.samples

    @property
    def _microbatches(self) -> int:
        return self._typical[0]

    @property
    def _sharing(self) -> float:
        """The samples for which a prompt is computed once."""
        return self.work.group_size / math.ceil(self.work.group_size / self._typical[1])

    def _layers(self, stage: int) -> int:
        return sum(self.layout.stage_layers[stage :: self.layout.pp])

    # The rest counts all layers of the model, on one rank of TP x CP.

    def _per_token(self, passes: Passes) -> float:
        costs, gpu, layout, model = self.costs, self.hardware, self.layout, self.costs.model
        hidden, uneven = self.itemsize * model.hidden, costs.unevenness(layout.ep)
        routes = costs.expert_layers * costs.experts * costs.expert_share * uneven
        products = gpu.products(costs.dense_flops + costs.expert_flops * uneven, self.itemsize)
        elementwise = gpu.reading(hidden * (model.layers * _MOVED_BY_A_LAYER + routes * _MOVED_FOR_AN_EXPERT))
        # TP gathers before each sublayer and scatters after it, except around the experts.
        tp = 2 * (2 * model.layers - costs.expert_layers) * gpu.gathering(layout.tp * hidden, layout.tp)
        ep = 2 * routes * gpu.all_to_all(layout.expert_tp * hidden, layout.ep * layout.expert_tp)
        pp = layout.pp * layout.vpp * gpu.sending(hidden) if layout.pp > 1 else 0
        own = passes.products * products + passes.elementwise * elementwise + passes.exchanges * (tp + ep + pp)
        return own / (layout.tp * layout.cp) + passes.gathers * self._context_gathers

    @cached_property
    def _context_gathers(self) -> float:
        if (layout := self.layout).cp == 1:
            return 0
        model = self.costs.model
        of_layers = (len(own) * layer.mixer.gathered_channels(layout) for layer, own in model.distinct_layers.items())
        channels = sum(of_layers) or model.kv_bytes(1)  # transformers' module declares no layers
        return self.hardware.gathering(self.itemsize * channels, layout.cp, layout.tp)

    def _attention(self, passes: Passes, context: float) -> float:
        flops = passes.attention * self.costs.attention_flops(context) / (self.layout.tp * self.layout.cp)
        return self.hardware.attention(flops, self.itemsize)

    def _head(self, passes: Passes) -> float:
        flops = passes.head * self.costs.head_flops / (self.layout.tp * self.layout.cp)
        return self.hardware.products(flops, self.itemsize)

    def _weights(self, passes: Passes) -> float:
        """Every micro-batch reads the weights, and adds to their fp32 gradients. Sharded ones travel each time."""
        read = self.hardware.reading(sum(self._held) * (passes.exchanges * self.itemsize + 8 * passes.gradients))
        travelling = min(2, passes.exchanges) * self.itemsize + 4 * passes.gradients
        return read + (self._among_copies(travelling) if self.layout.shard_parameters else 0)

    def _launches(self, passes: Passes) -> float:
        return passes.products * (
            self.costs.model.layers * TRAINING_LAYER + self.costs.expert_layers * TRAINING_EXPERTS
        )

    def _among_copies(self, bytes_per_weight: float) -> float:
        layout, gpu, (dense, experts) = self.layout, self.hardware, self._held
        seconds = gpu.gathering(dense, layout.copies, layout.tp)
        return bytes_per_weight * (seconds + gpu.gathering(experts, layout.expert_copies, layout.ep * layout.expert_tp))

    @cached_property
    def _held(self) -> tuple[float, float]:
        """The dense weights and the experts' weights that a rank computes with."""
        layout = self.layout
        return self.costs.dense_weights / layout.tp, self.costs.expert_weights / (layout.ep * layout.expert_tp)
