"""Megatron's DDP and distributed optimizer around one model."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from rlcore.compat.megatron import replace_fallbacks
from rlcore.compat.megatron_cpu import tensors_pass_for_cuda
from rlcore.config.schema.learning import OptimConfig

MOMENTS, MASTER = ("exp_avg", "exp_avg_sq"), "param"  # Megatron's names
BUCKET_ELEMENTS = None  # of the overlapped collectives; None lets Megatron choose by the DP size


class OptimizerShard(NamedTuple):
    """The part of a flattened parameter that this rank updates."""

    parameter: torch.Tensor
    start: int
    stop: int
    state: dict[str, torch.Tensor]  # the moments, once there are any, and in bf16 the master weights


class Optimizer:
    """AdamW on fp32 gradients and fp32 master weights, with its state split over the DP ranks."""

    def __init__(
        self, chunks: list[Any], config: OptimConfig, device: torch.device, kernels: str, overlap: bool
    ) -> None:
        replace_fallbacks(device, kernels)
        self._max_norm, model_config = config.clip_grad, chunks[0].config
        model_config.finalize_model_grads_func = _reduce_gradients
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
            bucket_size=BUCKET_ELEMENTS,
        )
        optimizer_config = OptimizerConfig(
            optimizer="adam",
            lr=config.lr,
            adam_beta1=config.betas[0],
            adam_beta2=config.betas[1],
            adam_eps=config.eps,
            weight_decay=config.weight_decay,
            bf16=model_config.bf16,
            params_dtype=model_config.params_dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=overlap,
        )
        with tensors_pass_for_cuda(device):
            self.ddps = [DistributedDataParallel(model_config, ddp_config, chunk) for chunk in chunks]
            self._megatron = get_megatron_optimizer(optimizer_config, self.ddps)
        for group in self._megatron.param_groups:  # Megatron leaves this to its scheduler; norms and biases have 0
            group["weight_decay"] = config.weight_decay * group.get("wd_mult", 1.0)
        self._gather = _WeightGather(self.ddps) if overlap else None
        if overlap:  # only the last micro-batch starts the reduction
            model_config.no_sync_func = [ddp.no_sync for ddp in self.ddps] if len(chunks) > 1 else self.ddps[0].no_sync

    def finish_gathering(self) -> None:
        if self._gather:
            self._gather.finish()

    def gradient_buffers(self) -> list[torch.Tensor]:
        return [buffer.grad_data for ddp in self.ddps for buffer in [*ddp.buffers, *ddp.expert_parallel_buffers]]

    def gather_gradients(self) -> None:
        """A backward pass leaves each DP rank with one reduced part of every bucket. This gives it all of them."""
        dense, experts = (
            parallel_state.get_data_parallel_group(with_context_parallel=True),
            parallel_state.get_expert_data_parallel_group(),
        )
        for ddp in self.ddps:
            for group, buffers in [(dense, ddp.buffers), (experts, ddp.expert_parallel_buffers)]:
                for bucket in (bucket for buffer in buffers for bucket in buffer.buckets):
                    parts = bucket.grad_data.chunk(group.size())
                    torch.distributed.all_gather(list(parts), parts[group.rank()].clone(), group=group)

    def state(self) -> list[torch.Tensor]:
        """Adam's moments, and the master weights where they are not the model's own."""
        return [tensor for shard in self.shards() for tensor in shard.state.values()]

    def shards(self) -> Iterator[OptimizerShard]:
        for part in self._parts():
            for parameter, (group, place) in part.model_param_group_index_map.items():
                master = part.optimizer.param_groups[group]["params"][place]
                owned = part._get_model_param_range_map(parameter)["param"]
                state = part.optimizer.state.get(master, {}) | ({MASTER: master} if self.ddps[0].config.bf16 else {})
                yield OptimizerShard(parameter, owned.start, owned.end, state)

    @property
    def step_count(self) -> int:
        return max(int(group.get("step", 0)) for group in self._megatron.param_groups)  # an empty one may not count

    def begin_at(self, step_count: int) -> None:
        """Adam starts anew at that step count, with moments of 0. The master weights stay."""
        for adam in (part.optimizer for part in self._parts()):
            adam.state.clear()
            for group in adam.param_groups:
                group["step"] = step_count
                for weight in group["params"]:
                    adam.state[weight] = {name: torch.zeros_like(weight) for name in MOMENTS}

    def zero_gradients(self) -> None:
        for ddp in self.ddps:
            ddp.zero_grad_buffer()
        self._megatron.zero_grad()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Returns the gradient's norm. All ranks get the same one, so they all step or all skip."""
        self.finish_gathering()
        self._megatron.prepare_grads()
        norm = float(self._megatron.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        clipping = 1.0 if self._max_norm is None else self._max_norm / (norm + 1e-6)
        for group in self._megatron.param_groups:
            group["lr"] = lr
            if clipping < 1 and group["params"]:
                torch._foreach_mul_([weight.grad for weight in group["params"]], clipping)
        self._megatron.step_with_ready_grads()
        if self._gather:
            self._gather.start()
        return norm

    def _parts(self) -> list[Any]:
        """Experts have an optimizer of their own."""
        return [part for part in self._megatron.chained_optimizers if part.optimizer]


def _reduce_gradients(models: list[DistributedDataParallel], token_count: Any, **options: Any) -> None:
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
