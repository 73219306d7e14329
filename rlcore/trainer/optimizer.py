"""The optimizer of one model. It is Megatron's distributed one, unless the model is sharded or the state offloaded."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from rlcore.compat.megatron import replace_fallbacks
from rlcore.compat.megatron_cpu import tensors_pass_for_cuda
from rlcore.config.schema.learning import OptimConfig
from rlcore.trainer.adam import MASTER, MOMENTS, OptimizerShard, WindowedAdam
from rlcore.trainer.data_parallel import DataParallel, ReplicatedParameters
from rlcore.weights.shards import FlatRange


class Optimizer:
    """AdamW on fp32 gradients and fp32 master weights, with its state split over the DP and CP ranks."""

    def __init__(self, parallel: DataParallel, config: OptimConfig, device: torch.device, kernels: str) -> None:
        replace_fallbacks(device, kernels)
        self._parallel, self.ddps, self._max_norm = parallel, parallel.ddps, config.clip_grad
        self._adam: _MegatronAdam | WindowedAdam
        if isinstance(parallel, ReplicatedParameters) and not config.offload:
            self._adam = _MegatronAdam(parallel, config, device)
            self._needs_sharing = parallel.overlaps  # otherwise Megatron's step gathers the weights
        else:
            self._adam = WindowedAdam(parallel.trained_ranges(), self.ddps, config, device)
            self._needs_sharing = True

    def finish_gathering(self) -> None:
        self._parallel.finish_gathering()

    def gradient_buffers(self) -> list[Tensor]:
        return self._parallel.gradient_buffers()

    def gather_gradients(self) -> None:
        """Completes the `main_grad` of each parameter that is not sharded."""
        if isinstance(self._parallel, ReplicatedParameters):
            self._parallel.gather_gradients()

    def state(self) -> list[Tensor]:
        """What it keeps on the device: Adam's moments, and the master weights where they are not the model's own."""
        return self._adam.state_on_device()

    def shards(self) -> Iterator[OptimizerShard]:
        return self._adam.shards()

    @property
    def step_count(self) -> int:
        return self._adam.step_count

    def begin_at(self, step_count: int) -> None:
        """Adam starts anew at that step count, with moments of 0. The master weights stay."""
        self._adam.begin_at(step_count)

    def zero_gradients(self) -> None:
        self._parallel.zero_gradients()

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Returns the gradient's norm. All ranks get the same one, so they all step or all skip."""
        self.finish_gathering()
        norm = self._adam.gradient_norm()
        if not math.isfinite(norm):
            return norm
        self._adam.step(lr, 1.0 if self._max_norm is None else self._max_norm / (norm + 1e-6))
        if self._needs_sharing:
            self._parallel.share_weights()
        return norm


class _MegatronAdam:
    def __init__(self, parallel: ReplicatedParameters, config: OptimConfig, device: torch.device) -> None:
        model_config = parallel.ddps[0].config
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
            overlap_param_gather=parallel.overlaps,
        )
        with tensors_pass_for_cuda(device):
            self._megatron = get_megatron_optimizer(optimizer_config, parallel.ddps)
        for group in self._megatron.param_groups:  # Megatron leaves this to its scheduler; norms and biases have 0
            group["weight_decay"] = config.weight_decay * group.get("wd_mult", 1.0)
        self._has_masters = model_config.bf16
        self._ranges: dict[Tensor, FlatRange] = {each.parameter: each for each, _ in parallel.trained_ranges()}

    def shards(self) -> Iterator[OptimizerShard]:
        for part in self._parts():
            for parameter, (group, place) in part.model_param_group_index_map.items():
                master, own = part.optimizer.param_groups[group]["params"][place], self._ranges[parameter]
                assert own.start == part._get_model_param_range_map(parameter)["param"].start
                state = part.optimizer.state.get(master, {}) | ({MASTER: master} if self._has_masters else {})
                yield OptimizerShard(own, state)

    def state_on_device(self) -> list[Tensor]:
        return [tensor for shard in self.shards() for tensor in shard.state.values()]

    @property
    def step_count(self) -> int:
        return max(int(group.get("step", 0)) for group in self._megatron.param_groups)  # an empty one may not count

    def begin_at(self, step_count: int) -> None:
        for adam in (part.optimizer for part in self._parts()):
            adam.state.clear()
            for group in adam.param_groups:
                group["step"] = step_count
                for weight in group["params"]:
                    adam.state[weight] = {name: torch.zeros_like(weight) for name in MOMENTS}

    def gradient_norm(self) -> float:
        self._megatron.prepare_grads()
        return float(self._megatron.get_grad_norm())

    def step(self, lr: float, clipping: float) -> None:
        for group in self._megatron.param_groups:
            group["lr"] = lr
            if clipping < 1 and group["params"]:
                torch._foreach_mul_([weight.grad for weight in group["params"]], clipping)
        self._megatron.step_with_ready_grads()
        self._megatron.zero_grad()

    def _parts(self) -> list[Any]:
        """Experts have an optimizer of their own."""
        return [part for part in self._megatron.chained_optimizers if part.optimizer]
