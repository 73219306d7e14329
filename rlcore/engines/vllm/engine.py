"""One TP rank of a vLLM replica. Each rank has its own scheduler; `Replica` keeps them in step by identical calls."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rlcore.compat.vllm import (
    PeakMemory,
    leave_process_groups_to_us,
    shut_down_vllm,
    starting_vllm,
)
from rlcore.compat.vllm_models import use_native_model_classes
from rlcore.compat.vllm_outputs import (
    bound_sampling_masks,
    finish_steps_in_flight,
    return_routes_on_every_rank,
    routes_so_far,
)
from rlcore.config.schema import Recipe
from rlcore.core.engine import Completion, Request
from rlcore.core.errors import OutOfSync, RunError, UserError
from rlcore.core.imports import heavy_imports
from rlcore.core.routes import ExpertIds
from rlcore.engines.generation import Detokenize, DrawnToken, Generation
from rlcore.engines.vllm.arguments import engine_arguments, layers_as_declared
from rlcore.engines.vllm.loading import WeightLoader
from rlcore.families.slice_map import SliceMap
from rlcore.formats.pretrained import Pretrained
from rlcore.weights.streams import WeightStream


class VllmEngine:
    """Implements `rlcore.engines.generation.Engine`."""

    def __init__(
        self, recipe: Recipe, source: Pretrained, longest_sequence: int, device: torch.device, detokenize: Detokenize
    ) -> None:
        self._device, self._detokenize = device, detokenize
        with starting_vllm(device), layers_as_declared(source.architecture):
            with heavy_imports():
                from vllm import EngineArgs, LLMEngine
                from vllm.exceptions import VLLMValidationError
                from vllm.usage.usage_lib import UsageContext

                use_native_model_classes()
                if recipe.rollout.top_k:
                    bound_sampling_masks()
                if recipe.rollout.replay_routing:
                    return_routes_on_every_rank()
            try:
                arguments = EngineArgs(**engine_arguments(recipe, source, longest_sequence, device))
                # The context chooses the defaults. That of `vllm.LLM` sizes a step for the device, such as 16,384
                # tokens on an H100. Without one, a step has 2,048 tokens everywhere.
                self._vllm: Any = LLMEngine.from_engine_args(arguments, UsageContext.LLM_CLASS)
            except (ValueError, VLLMValidationError) as error:
                raise UserError(f"vLLM refuses its settings, which rollout.vllm can change: {error}") from None
        leave_process_groups_to_us(self._vllm)
        (self._model,) = self._vllm.apply_model(lambda model: model)
        slice_map, dtype = SliceMap.of(source.architecture), getattr(torch, recipe.model.dtype)
        self._loader = WeightLoader(self._model, self._vllm.vllm_config, slice_map, dtype, device)
        self.needs = self._loader.needs
        self._peak = PeakMemory(device)
        self._returns_routes = recipe.rollout.replay_routing
        self._waiting: list[Generation] = []
        self._running: dict[str, Generation] = {}
        self._asleep: set[str] = set()  # vLLM's tags
        self._version: int | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    @property
    def has_weights(self) -> bool:
        return self._version is not None

    def sleep(self) -> None:
        self._forget_weights()
        if "weights" not in self._asleep:
            with self._peak.sleeping_or_waking():
                self._vllm.sleep(level=2)
            self._asleep = {"weights", "kv_cache"}

    def peak_gpu_memory(self) -> int:
        return self._peak.bytes

    def close(self) -> None:
        self._forget_weights()
        # vLLM's allocator unmaps memory as it frees it. For memory that is asleep, and so unmapped already, that fails.
        self._wake("weights")
        self._wake("kv_cache")
        del self._model, self._loader
        shut_down_vllm(vars(self).pop("_vllm"))

    def load_weights(self, stream: WeightStream, version: int) -> None:
        self._forget_weights()
        self._wake("weights")
        self._loader.load(stream)
        if not self._vllm.reset_prefix_cache():
            raise OutOfSync("vLLM could not clear its prefix cache after the weight sync")
        self._version = version

    def submit(self, requests: Sequence[Request]) -> None:
        self._waiting.extend(map(Generation, requests))

    def abort(self, request_ids: Sequence[int]) -> None:
        wanted = set(request_ids)
        self._withdraw([str(key) for key in request_ids if str(key) in self._running])
        self._waiting = [sequence for sequence in self._waiting if sequence.request.id not in wanted]

    def step(self) -> list[Completion]:
        if (version := self._version) is None:
            raise RunError("the engine was asked to generate before a complete weight sync")
        self._wake("kv_cache")
        for sequence in self._waiting:
            self._add(sequence)
        self._waiting = []
        return [completion for output in self._vllm.step() if (completion := self._take(output, version))]

    def _add(self, sequence: Generation) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling, key = sequence.request.sampling, str(sequence.request.id)
        temperature, top_k = sampling.temperature, sampling.top_k
        if (model := self._vllm.model_config).return_sampling_mask:  # then vLLM demands both, of evaluation too
            temperature, top_k = (temperature, top_k or model.get_vocab_size()) if temperature else (1.0, 1)
        settings = SamplingParams(
            temperature=temperature,
            top_k=top_k,
            top_p=sampling.top_p,
            max_tokens=sampling.max_new_tokens - len(sequence.ids),
            seed=int(sequence.generator.integers(2**63)),
            stop_token_ids=sorted(sampling.stop_ids),
            ignore_eos=True,  # the request names every stop token
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            routed_experts_prompt_start=len(sequence.context) - 1
            if sequence.next_route is None
            else sequence.next_route,
        )
        self._vllm.add_request(key, {"type": "token", "prompt_token_ids": sequence.context.tolist()}, settings)
        self._running[key] = sequence

    def _take(self, output: Any, version: int) -> Completion | None:
        sequence = self._running[output.request_id]
        for token in _new_tokens(output):
            if reason := sequence.append(token, version, self._detokenize):
                self._take_routes(output.request_id, output.outputs[0].routed_experts)
                self._withdraw([output.request_id])
                return sequence.completion(reason)
        if output.finished:
            raise RunError(f"vLLM ended a reply after {len(sequence.ids)} tokens: {output.outputs[0].finish_reason}")
        return None

    def _take_routes(self, key: str, at_the_end: ExpertIds | None = None) -> None:
        """vLLM gives them only with a request that it ends itself, and not at a stop string or a sync."""
        sequence = self._running[key]
        chunks = routes_so_far(self._vllm, key) if at_the_end is None else [at_the_end]
        if chunks and sequence.next_route is not None:
            sequence.add_routes(sequence.next_route, np.concatenate(chunks))

    def _withdraw(self, keys: list[str]) -> list[Generation]:
        self._vllm.abort_request(keys)
        return [self._running.pop(key) for key in keys]

    def _forget_weights(self) -> None:
        self._version = None
        for key in self._running:
            self._take_routes(key)
        unfinished = self._withdraw(list(self._running))
        if self._returns_routes:
            finish_steps_in_flight(self._vllm)
        for sequence in unfinished:
            sequence.restart()
        self._waiting = unfinished + self._waiting

    def _wake(self, tag: str) -> None:
        if tag in self._asleep:
            if self._device.type == "cuda":
                torch.cuda.empty_cache()  # vLLM maps its memory outside PyTorch's allocator
            with self._peak.sleeping_or_waking():
                self._vllm.wake_up([tag])
            self._asleep.remove(tag)


def _new_tokens(output: Any) -> Iterator[DrawnToken]:
    (reply,) = output.outputs
    supports = reply.sampling_mask.token_ids if reply.sampling_mask else [()] * len(reply.token_ids)
    for token, top, support in zip(reply.token_ids, reply.logprobs or [], supports, strict=True):
        yield DrawnToken(token, top[token].logprob, support)
