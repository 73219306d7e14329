"""How the DP and CP ranks keep a trained model's weights alike: by default, each has all of them, in Megatron's DDP."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from rlcore.compat.megatron_cpu import tensors_pass_for_cuda
from rlcore.weights.shards import FlatRange

BUCKET_ELEMENTS = None  # of the overlapped collectives; None lets Megatron choose by the DP size


class TrainedRange(NamedTuple):
    """A part of a flattened parameter that this rank updates."""

    weights: FlatRange
    gradient: Tensor  # fp32; after a backward pass, the sum over all ranks


class DataParallel(Protocol):
    ddps: list[Any]  # the chunks, wrapped for Megatron's schedules

    def trained_ranges(self) -> list[TrainedRange]: ...

    def gradient_buffers(self) -> list[Tensor]: ...

    def zero_gradients(self) -> None: ...

    def share_weights(self) -> None:
        """After each rank has updated its ranges. It may go on until `finish_gathering`."""

    def finish_gathering(self) -> None: ...


class ReplicatedParameters:
    """Every rank has whole weights and fp32 gradients, and gets the sum of one part of each bucket."""

    def __init__(self, chunks: Any, device: torch.device, overlap: bool) -> None:
        model_config = chunks[0].config
        model_config.finalize_model_grads_func = reduce_gradients
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
            bucket_size=BUCKET_ELEMENTS,
        )
        with tensors_pass_for_cuda(device):
            self.ddps = [DistributedDataParallel(model_config, ddp_config, chunk) for chunk in chunks]
        self.overlaps, self._gather = overlap, _WeightGather(self.ddps) if overlap else None
        if overlap:  # only the last micro-batch starts the reduction
            model_config.no_sync_func = [ddp.no_sync for ddp in self.ddps] if len(chunks) > 1 else self.ddps[0].no_sync

    def trained_ranges(self) -> list[TrainedRange]:
        ranges = []
        for group, bucket in self._buckets():
            own = bucket.grad_data.chunk(group.size())[group.rank()]
            for parameter in bucket.params_list:
                first = own.storage_offset() - parameter.main_grad.storage_offset()
                start, stop = max(0, first), min(parameter.numel(), first + len(own))
                if start < stop:
                    weights = FlatRange(parameter, start, parameter.detach().view(-1)[start:stop])
                    ranges.append(TrainedRange(weights, parameter.main_grad.view(-1)[start:stop]))
        return ranges

    def gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for ddp in self.ddps for buffer in [*ddp.buffers, *ddp.expert_parallel_buffers]]

    def zero_gradients(self) -> None:
        for ddp in self.ddps:
            ddp.zero_grad_buffer()

    def share_weights(self) -> None:
        if self._gather:
            return self._gather.start()
        for ddp in self.ddps:
            ddp.start_param_sync()

    def finish_gathering(self) -> None:
        if self._gather:
            self._gather.finish()

    def gather_gradients(self) -> None:
        """A backward pass leaves each rank with one reduced part of every bucket. This gives it all of them."""
        for group, bucket in self._buckets():
            parts = bucket.grad_data.chunk(group.size())
            torch.distributed.all_gather(list(parts), parts[group.rank()].clone(), group=group)

    def _buckets(self) -> Iterator[tuple[Any, Any]]:
        """Each with the group of the ranks that share it."""
        dense = parallel_state.get_data_parallel_group(with_context_parallel=True)
        experts = parallel_state.get_expert_data_parallel_group()
        for ddp in self.ddps:
            for group, buffers in [(dense, ddp.buffers), (experts, ddp.expert_parallel_buffers)]:
                yield from ((group, bucket) for buffer in buffers for bucket in buffer.buckets)


def reduce_gradients(models: list[DistributedDataParallel], token_count: Any, **options: Any) -> None:
    """Sum over DP, over TP for replicated weights and over stages for a tied embedding; divide by nothing."""
    finalize_model_grads(models, None, **options)


class _WeightGather:
    """Gathers a step's new weights over DP while the next forward pass begins.

    Megatron's own hooks start a gather at the first forward pass after a backward one, even if no step lay between,
    and then not again. They also miss every weight that is used without a call of its module. So the step starts all
    gathers, and each layer waits for its own.
    """

    def __init__(self, ddps: list[Any]) -> None:
        # The buckets are laid out in the order of the backward pass.
        self._groups = [
            each for ddp in ddps for each in [*ddp.bucket_groups[::-1], *ddp.expert_parallel_bucket_groups[::-1]]
        ]
        for ddp in ddps:
            ddp.disable_forward_pre_hook(param_sync=False)
            gpt = ddp.module
            for module in [*([gpt.embedding] if gpt.pre_process else []), *gpt.decoder.layers]:
                own = {ddp.param_to_bucket_group[each] for each in module.parameters() if each.requires_grad}
                self._wait_before(module, own)
            if gpt.post_process:  # the head follows
                self._wait_before(gpt.decoder.final_layernorm, self._groups)

    def start(self) -> None:
        for group in self._groups:
            group.start_param_sync()

    def finish(self) -> None:
        _wait_for(self._groups)

    def _wait_before(self, module: torch.nn.Module, groups: Iterable[Any]) -> None:
        module.register_forward_pre_hook(lambda *_: _wait_for(groups))


def _wait_for(groups: Iterable[Any]) -> None:
    for group in groups:
        if group.param_gather_handle is not None:
            group.start_param_sync(force_sync=True)  # with a handle, this only waits
