"""AdamW on a rank's ranges of the parameters, for sharded parameters and for `optim.offload`.

Megatron's optimizer can do neither: it needs whole parameters, and makes all master weights on the device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from megatron.core.optimizer.clip_grads import get_grad_norm_fp32
from megatron.core.tensor_parallel import param_is_not_tensor_parallel_duplicate
from megatron.core.transformer.module import param_is_not_shared
from torch import Tensor

from rlcore.compat.megatron import fused_adamw
from rlcore.config.schema.learning import OptimConfig
from rlcore.core.tiles import OPTIMIZER_WINDOW
from rlcore.trainer.data_parallel import TrainedRange
from rlcore.weights.shards import FlatRange

MOMENTS, MASTER = ("exp_avg", "exp_avg_sq"), "param"  # Megatron's names
_ALIGNMENT = 16  # elements

State = dict[str, Tensor]  # the moments, and in bf16 the master weights


class OptimizerShard(NamedTuple):
    """A part of a flattened parameter that this rank updates."""

    weights: FlatRange
    state: State  # Megatron's has no moments before its first step


class _Part(NamedTuple):
    weights: FlatRange
    gradient: Tensor
    place: slice  # in its window


@dataclass(frozen=True)
class _Window:
    """The state of neighbouring ranges. It moves between the host and the device as a whole."""

    parts: list[_Part]
    state: State


class WindowedAdam:
    """The update always runs on the device. With `optim.offload`, the state passes through it a window at a time."""

    def __init__(self, ranges: Sequence[TrainedRange], chunks: Any, config: OptimConfig, device: torch.device) -> None:
        self._config, self._device, self.step_count = config, device, 0
        self._gradients = [each.gradient for each in ranges]
        self._counted = [gradient for weights, gradient in ranges if _counts_in_norm(weights.parameter)]
        named = [pair for chunk in chunks for pair in chunk.named_parameters()]
        self._undecayed = {each for name, each in named if each.ndim == 1 or name.endswith(".bias")}  # as in Megatron
        self._names = (*MOMENTS, MASTER) if chunks[0].config.bf16 else MOMENTS
        self._windows = [_Window(parts, self._new_state(parts[-1].place.stop)) for parts in _windows(ranges)]
        self._shards = [  # made now, because no view can be taken of what `train.offload` has moved
            OptimizerShard(weights, {name: values[place] for name, values in window.state.items()})
            for window in self._windows
            for weights, _, place in window.parts
        ]
        self._api: Any = torch.get_device_module(device)
        self._upload, self._download = self._api.Stream(), self._api.Stream()
        self.begin_at(0)
        for weights, state in self.shards():
            if MASTER in state:
                state[MASTER].copy_(weights.values)

    def shards(self) -> Iterator[OptimizerShard]:
        return iter(self._shards)

    def state_on_device(self) -> list[Tensor]:
        return [] if self._config.offload else [each for window in self._windows for each in window.state.values()]

    def begin_at(self, step_count: int) -> None:
        self.step_count = step_count
        for window in self._windows:
            for name in MOMENTS:
                window.state[name].zero_()

    def gradient_norm(self) -> float:
        return float(get_grad_norm_fp32(self._counted, grad_stats_parallel_group=torch.distributed.group.WORLD))

    def step(self, lr: float, clipping: float) -> None:
        self.step_count += 1
        if clipping < 1 and self._gradients:
            torch._foreach_mul_(self._gradients, clipping)
        for window, state in self._streamed() if self._config.offload else ((w, w.state) for w in self._windows):
            self._update(window.parts, state, lr)

    def _new_state(self, size: int) -> State:
        """Pinned memory comes in powers of two, which is why a full window is one."""
        device = torch.device("cpu") if self._config.offload else self._device
        options: dict[str, Any] = {"device": device, "pin_memory": device != self._device}
        return {name: torch.empty(size, dtype=torch.float32, **options) for name in self._names}

    def _streamed(self) -> Iterator[tuple[_Window, State]]:
        """Each window with a copy of its state on the device. The next one arrives while that is updated and leaves."""
        api, upload, download = self._api, self._upload, self._download
        size = max((window.parts[-1].place.stop for window in self._windows), default=0)
        rooms = torch.empty((2, len(self._names), size), dtype=torch.float32, device=self._device)
        copies = [dict(zip(self._names, room, strict=True)) for room in rooms]
        main = api.current_stream()

        def fetch(number: int) -> None:
            upload.wait_stream(download)  # the window before the last has then left its room
            with api.stream(upload):
                for name, values in self._windows[number].state.items() if number < len(self._windows) else ():
                    copies[number % 2][name][: len(values)].copy_(values, non_blocking=True)

        upload.wait_stream(main)
        fetch(0)
        for number, window in enumerate(self._windows):
            main.wait_stream(upload)
            fetch(number + 1)
            yield window, copies[number % 2]
            download.wait_stream(main)
            with api.stream(download):
                for name, values in window.state.items():
                    values.copy_(copies[number % 2][name][: len(values)], non_blocking=True)
        api.synchronize()  # a checkpoint may now read the state, and any stream may reuse the rooms

    def _update(self, parts: list[_Part], state: State, lr: float) -> None:
        config, has_masters = self._config, MASTER in state
        for is_decayed in (True, False):
            if not (own := [part for part in parts if (part.weights.parameter not in self._undecayed) == is_decayed]):
                continue
            views = {name: [values[part.place] for part in own] for name, values in state.items()}
            weights = [part.weights.values for part in own]
            decay = config.weight_decay * is_decayed
            settings = {"lr": lr, "betas": config.betas, "eps": config.eps, "weight_decay": decay}
            tensors = views.get(MASTER, weights), [part.gradient for part in own], *(views[name] for name in MOMENTS)
            fused_adamw(tensors, settings | {"step": self.step_count})
            if has_masters:
                torch._foreach_copy_(weights, views[MASTER])


def _counts_in_norm(parameter: Tensor) -> bool:
    """Of the copies on other TP ranks, and of a tied embedding's on two stages, one counts."""
    return bool(param_is_not_shared(parameter) and param_is_not_tensor_parallel_duplicate(parameter))


def _windows(ranges: Sequence[TrainedRange]) -> Iterator[list[_Part]]:
    """A range may run on from one window into the next."""
    parts, used = [], 0
    for (parameter, start, weights), gradient in ranges:
        done = 0
        while done < len(weights):
            count = min(len(weights) - done, OPTIMIZER_WINDOW - used)
            own = FlatRange(parameter, start + done, weights[done : done + count])
            parts.append(_Part(own, gradient[done : done + count], slice(used, used + count)))
            done, used = done + count, used + count + -count % _ALIGNMENT
            if used == OPTIMIZER_WINDOW:
                yield parts
                parts, used = [], 0
    if parts:
        yield parts
