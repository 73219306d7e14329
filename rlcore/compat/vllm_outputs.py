"""Workarounds for what vLLM reports beside a token: the support that it was drawn from, and its experts."""

import functools
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np

from rlcore.core.support import MAX_SUPPORT


@functools.cache
def bound_sampling_masks() -> None:
    """A mask of more than `MAX_SUPPORT` tokens is reported as empty.

    vLLM reports masks for all requests or for none. For an evaluation without top-k, it would make a Python list of
    the whole vocabulary for every token.
    """
    from vllm.platforms import current_platform

    if current_platform.uses_standalone_cpu_model_runner():
        masks = import_module("vllm.v1.worker.cpu.sampler").CPUSamplingMaskTensors
    else:
        masks = import_module("vllm.v1.worker.gpu.sample.output").SamplingMaskTensors
    to_lists = masks.tolists

    def to_bounded_lists(self: Any, *arguments: Any) -> Any:
        return to_lists(self._replace(counts=self.counts * (self.counts <= MAX_SUPPORT)), *arguments)

    masks.tolists = to_bounded_lists


@functools.cache
def return_routes_on_every_rank() -> None:
    """vLLM collects routes only on a replica's first rank. But each rank has a scheduler, which fails without them."""
    from vllm.distributed.aux_output_connector import worker
    from vllm.platforms import current_platform

    worker.get_tp_group = lambda: SimpleNamespace(is_first_rank=True)
    if current_platform.uses_standalone_cpu_model_runner():
        _return_routes_without_triton()


def routes_so_far(engine: Any, request_id: str) -> list[Any]:
    """The arrays that vLLM would join when the request ends. If it is aborted instead, vLLM drops them."""
    processor = engine.output_processor
    states = (processor.request_states[internal] for internal in processor.external_req_ids.get(request_id, ()))
    return [chunk for state in states for chunk in state.routed_experts_chunks]


def finish_steps_in_flight(engine: Any) -> None:
    """With routes, vLLM's next step fails if the prefix cache was reset while an earlier step was still running."""
    while engine.engine_core.engine_core.batch_queue:
        engine.step()


def _return_routes_without_triton() -> None:
    """The model runner without Triton lacks the few calls with which the GPUs' runner collects routes."""
    from vllm.config import VllmConfig
    from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
    from vllm.v1.outputs import AsyncModelRunnerOutput
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner as Runner

    find_unsupported = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
    initialize, execute, sample = Runner.initialize_kv_cache, Runner.execute_model, Runner.sample_tokens
    shut_down = Runner.shutdown

    class OutputWithRoutes(AsyncModelRunnerOutput):
        """As on GPUs, the routes are filed only when the scheduler asks for the step's output."""

        def __init__(self, output: Any, pending: Any) -> None:
            self._output, self._pending = output, pending

        def get_output(self) -> Any:
            self._output.aux_output_connector_output = self._pending.process_output()
            return self._output

        def get_kv_connector_output(self) -> Any:
            return self._output.kv_connector_output

    def initialize_with_routes(runner: Any, cache_config: Any, *arguments: Any, **options: Any) -> None:
        initialize(runner, cache_config, *arguments, **options)
        if runner.vllm_config.aux_output_config.enabled:
            runner.aux_output_connector = get_aux_output_connector(runner.model, runner.vllm_config)
            runner.aux_output_connector.initialize_output_storage(runner.kv_cache_config)

    def execute_with_routes(runner: Any, scheduled: Any, *arguments: Any, **options: Any) -> Any:
        if runner.aux_output_connector and not options.get("dummy_run"):
            runner.aux_output_connector.begin_step(scheduled.aux_output_connector_metadata)
        return execute(runner, scheduled, *arguments, **options)

    def sample_with_routes(runner: Any, grammar: Any) -> Any:
        connector, state = runner.aux_output_connector, runner.execute_model_state
        if not (connector and state and (pending := connector.prepare_output(state.input_batch))):
            return sample(runner, grammar)
        pending.token_starts, pending.query_start_loc = pending.token_starts.copy(), pending.query_start_loc.copy()
        output = sample(runner, grammar)
        sampled = np.array([len(tokens) for tokens in output.sampled_token_ids])
        pending.enqueue_cpu_copy(num_sampled=sampled, num_rejected=np.zeros_like(sampled))
        return OutputWithRoutes(output, pending)

    def shut_down_with_routes(runner: Any) -> None:
        if runner.aux_output_connector:
            runner.aux_output_connector.close()
        shut_down(runner)

    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: [
        feature for feature in find_unsupported(config) if not feature.startswith("routed-expert")
    ]
    Runner.aux_output_connector, Runner.initialize_kv_cache = None, initialize_with_routes
    Runner.execute_model, Runner.sample_tokens = execute_with_routes, sample_with_routes
    Runner.shutdown = shut_down_with_routes
