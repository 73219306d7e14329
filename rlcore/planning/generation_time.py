"""An estimate of how long vLLM's replicas take for a step's replies, and for a weight sync."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from rlcore.planning.hardware import DECODE_EXPERTS, DECODE_LAYER, DECODE_REPLY, LOADING_A_TENSOR, Hardware
from rlcore.planning.lengths import ReplyLengths
from rlcore.planning.model_costs import ModelCosts
from rlcore.planning.workload import Workload

_TILE = 64  # the experts' kernels round a rank's channels up to a multiple of this


@dataclass(frozen=True)
class GenerationTime:
    """For one layout of the engines. All replicas work alike, and times are in seconds."""

    costs: ModelCosts
    hardware: Hardware
    work: Workload
    lengths: ReplyLengths
    itemsize: int
    tp: int
    ep: int
    replicas: int
    _known: dict[tuple[int, int], float] = field(default_factory=dict, init=False)

    def running(self, cache: float, max_batch_size: int) -> int:
        """The replies that a replica decodes at once with `cache` bytes on each rank. Most are far from the limit."""
        return max(1, min(max_batch_size, int(cache / self._bytes_of_a_running_reply)))

    def seconds(self, replies: int, running: int) -> float:
        """Until the last of that many has ended.

        While replies wait, each that ends makes room for the next. Then the batch shrinks, down to the longest reply.
        """
        if (replies, running) not in self._known:
            lengths, prompt, own = self.lengths, self.work.prompt, math.ceil(replies / self.replicas)
            batch, longest = min(own, running), lengths.longest_of(replies)
            full = (own - batch) * lengths.mean / batch * self._decode(batch, prompt + lengths.mean_position)
            tail = sum(
                span.tokens * self._decode(max(1, batch * span.running), prompt + span.middle)
                for span in lengths.spans
                if span.middle <= longest
            )
            self._known[replies, running] = math.ceil(own / self.work.group_size) * self._prefill(prompt) + full + tail
        return self._known[replies, running]

    def resuming(self, replies: int, running: int) -> float:
        """A sync empties the cache, so the replies that it has paused are prefilled again."""
        batch = min(running, replies / self.replicas)
        return batch * self._prefill(self.work.prompt / self.work.group_size + self.lengths.mean_position)

    def sync(self, weights: float, senders: int) -> float:
        """Each rank receives the `weights` bytes that it holds."""
        busiest = weights * max(1, self.tp * self.replicas / senders)
        return self.hardware.sending(busiest) + self.costs.tensors * LOADING_A_TENSOR

    def _decode(self, batch: float, context: float) -> float:
        """One token for each of `batch` replies. Reading the weights and the cache usually takes the longest."""
        costs, gpu, itemsize, model = self.costs, self.hardware, self.itemsize, self.costs.model

        def product(weights: float, flops: float) -> float:
            return max(gpu.reading(itemsize * weights), gpu.products(batch * flops, itemsize)) / self.tp

        dense = product(costs.dense_weights, costs.dense_flops + costs.head_flops)
        chosen = 1 - (1 - costs.expert_share) ** batch  # only these experts are read
        experts = product(chosen * costs.expert_weights, costs.expert_flops) * self._surcharge_of_experts
        keys = costs.attention_flops(context) / (costs.attention_flops(0) or 1)  # fewer than `context` in a window
        cache = gpu.reading(batch * (keys * self._bytes_of_a_token + 2 * self._bytes_of_a_state))
        latency = model.layers * DECODE_LAYER + costs.expert_layers * DECODE_EXPERTS + batch * DECODE_REPLY
        return dense + experts + cache + latency + self._all_reduces(batch)

    def _prefill(self, tokens: float) -> float:
        costs, gpu = self.costs, self.hardware
        products = gpu.products(costs.dense_flops + costs.expert_flops * self._surcharge_of_experts, self.itemsize)
        attention = gpu.attention(costs.attention_flops(tokens / 2), self.itemsize)
        return tokens * (products + attention) / self.tp + self._all_reduces(tokens)

    def _all_reduces(self, tokens: float) -> float:
        model = self.costs.model
        return 2 * model.layers * self.hardware.all_reduce(tokens * model.hidden * self.itemsize, self.tp)

    @cached_property
    def _surcharge_of_experts(self) -> float:
        """With EP, the ranks' loads differ. Without, each has a narrow slice of every expert."""
        if self.ep > 1:
            return self.costs.unevenness(self.ep)
        widths = (size.size / self.tp for size in self.costs.model.split_sizes() if size.degree == "expert_tp")
        return max((math.ceil(width / _TILE) * _TILE / width for width in widths), default=1)

    @cached_property
    def _bytes_of_a_running_reply(self) -> float:
        """The mean while new replies replace those that end; or the peak, if a whole batch starts at once."""
        lengths, prompt = self.lengths, self.work.prompt / self.work.group_size
        tokens = max(prompt + lengths.mean_position, *(span.running * (prompt + span.middle) for span in lengths.spans))
        return tokens * self._bytes_of_a_token + self._bytes_of_a_state

    @cached_property
    def _bytes_of_a_token(self) -> int:
        return self.costs.model.kv_bytes(self.itemsize, self.tp)

    @cached_property
    def _bytes_of_a_state(self) -> int:
        return self.costs.model.recurrent_bytes(self.tp)
