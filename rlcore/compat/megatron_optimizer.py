"""Replacements for what Megatron's optimizer falls back on without Transformer Engine or Apex."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from megatron.core import optimizer as megatron_optimizer
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.optimizer import clip_grads, distrib_optimizer
from torch import Tensor
from torch.optim.adamw import adamw


class FusedAdamW(torch.optim.Optimizer):
    """PyTorch's fused AdamW kernel behind the interface of Apex's `FusedAdam`.

    The fallback makes several passes over the state on CPUs. It also keeps a step count per parameter, where
    Megatron's optimizer state expects one per parameter group.
    """

    def __init__(self, params: Any, adam_w_mode: bool = True, **settings: Any) -> None:
        assert adam_w_mode
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            states = [self.state[weight] for weight in weights]
            for weight, state in zip(weights, states, strict=True):
                if not state:
                    state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
            # The kernel adds one to each count, so the parameters cannot share a tensor.
            steps_before = torch.full((len(weights),), group["step"] - 1.0, device=weights[0].device)
            adamw(
                weights,
                [weight.grad for weight in weights],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                list(steps_before.unbind()),
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
            )


def accurate_l2_norm(chunk_size: int, flag: Tensor, tensor_lists: list[list[Tensor]], *_: Any) -> tuple[Tensor, None]:
    """On CPUs `torch.norm` loses digits on a large fp32 tensor, so the norm would depend on how ranks split it."""
    chunks = [chunk for tensor in tensor_lists[0] for chunk in tensor.reshape(-1).split(2**18)]
    return torch.stack([chunk.dot(chunk) for chunk in chunks]).double().sum().sqrt().float().view(1), None


def l2_norm_on_the_gpu(chunk_size: int, flag: Tensor, tensor_lists: list[list[Tensor]], *_: Any) -> tuple[Tensor, None]:
    """Megatron's fallback brings each parameter's norm to the host, and so waits once for every parameter."""
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensor_lists[0]))).view(1), None


def _skipped_when_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """In a group of one these in-place collectives change nothing, but gloo still copies the whole model."""

    def run(output: Tensor, source: Tensor, *, group: Any, **options: Any) -> Any:
        if group.size() == 1 and output.data_ptr() == source.data_ptr():
            return None
        return collective(output, source, group=group, **options)

    return run


def replace_fallbacks(device: torch.device, kernels: str = "pytorch") -> None:
    """Megatron takes whichever library it finds, so the recipe's choice is put in its place too."""
    library = {"transformer_engine": "transformer_engine.pytorch.optimizers", "apex": "apex.optimizers"}.get(kernels)
    adam = import_module(library).FusedAdam if library else FusedAdamW
    vars(megatron_optimizer).update(Adam=adam, USING_PYTORCH_OPTIMIZER=False)
    vars(distrib_optimizer).update(Adam=adam, HAVE_APEX_OR_TE=True)
    vars(clip_grads).update(l2_norm_impl=accurate_l2_norm if device.type == "cpu" else l2_norm_on_the_gpu)
    if device.type == "cpu":
        vars(param_and_grad_buffer).update(
            dist_all_gather_func=_skipped_when_alone(torch.distributed.all_gather_into_tensor),
            dist_reduce_scatter_func=_skipped_when_alone(torch.distributed.reduce_scatter_tensor),
        )
