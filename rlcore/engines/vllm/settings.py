"""Which versions of vLLM rlcore works with, and what `rollout.vllm` may hold. Nothing here imports vLLM."""

import re
from typing import Any

from rlcore.config.schema import Recipe
from rlcore.core.errors import UserError, suggest

TESTED_RELEASE = "0.36"  # rlcore reaches into vLLM's internals, which change with every release

_SET_BY_KEY = {
    "model": "model.path",
    "dtype": "model.dtype",
    "hf_overrides": "model.config_overrides",
    "seed": "train.seed",
    "tensor_parallel_size": "rollout.tp",
    "data_parallel_size": "rollout.replicas",
    "enable_expert_parallel": "rollout.ep",
    "max_num_seqs": "rollout.max_batch_size",
    "max_model_len": "rollout.max_new_tokens",
    "return_sampling_mask": "rollout.top_k",
    "enable_return_routed_experts": "rollout.replay_routing",
    "aux_output_config": "rollout.replay_routing",
}
# Patterns of the other arguments that cannot be set, by the reason.
_FIXED = {
    "rlcore cannot sync weights into a quantized engine": "quantization.*",
    "the engine takes its weights only from rlcore's sync": (
        "load_format|hf_config_path|model_impl|model_class_overrides|model_share_config|weight_transfer_config"
    ),
    "it would change the log-probs that training relies on": (
        "logprobs_mode|logits_processors|masked_token_ids|watermark_config|spec(ulative)?_.*"
        "|enable_batch_sharded_sampling|(override_)?generation_config"
    ),
    "a cache outside the engine would outlive the weights that filled it": "kv_offloading_.*|kv_transfer_config",
    "rlcore places the engine's ranks": "(pipeline|.*_context)_parallel_size|distributed_executor_backend|device_ids",
    "the weight sync needs each weight to stay where vLLM first put it": (
        "enable_(eplb|elastic_ep)|eplb_config|(cpu_)?offload_.*"
    ),
    "rlcore decides when the engine holds memory": "enable_(sleep_mode|cumem_allocator|extensible_kv_cache)",
    "the engine gets token ids, and has no tokenizer": "skip_tokenizer_init",
}
_BLOCKS = ("compilation_config", "additional_config")  # rlcore has entries of its own in these


def is_tested(version: str) -> bool:
    """Any patch release and any build counts, as in 0.36.1+cpu. A release candidate or a nightly build does not."""
    return bool(re.fullmatch(rf"{re.escape(TESTED_RELEASE)}(\.\d+)+(\.post\d+)?(\+.*)?", version))


def gpu_share(recipe: Recipe) -> float:
    """The part of a GPU that the engine takes, unless `rollout.kv_cache_gib` is set."""
    if recipe.rollout.placement != "colocated":
        return 0.9
    return 0.8 if recipe.train.offload else 0.4


def check_arguments(arguments: dict[str, Any]) -> None:
    """The names in `rollout.vllm`. Their values are left to vLLM."""
    for name, value in arguments.items():
        if reason := _refusal(name):
            raise UserError(f"rollout.vllm.{name} cannot be set: {reason}")
        if name not in ARGUMENT_NAMES:
            allowed = [each for each in ARGUMENT_NAMES if not _refusal(each) and not each.startswith("_")]
            raise UserError(f"rollout.vllm.{name} is not one of vLLM's engine arguments; {suggest(name, allowed)}")
        if name in _BLOCKS and not isinstance(value, dict):
            raise UserError(
                f"rollout.vllm.{name} must be a block; set its entries, as in rollout.vllm.{name}.KEY=VALUE"
            )


def _refusal(name: str) -> str | None:
    if name in _SET_BY_KEY:
        return f"set {_SET_BY_KEY[name]} instead"
    return next((f"{reason}; remove it" for reason, names in _FIXED.items() if re.fullmatch(names, name)), None)


# The fields of vLLM 0.36's `EngineArgs`, so that a machine without vLLM can check a recipe. A test compares this list
# with the installed vLLM.
_NAMES = """
_api_process_count _api_process_rank additional_config aggregate_engine_logging all2all_backend all2all_timeout_seconds
allow_deprecated_quantization allowed_local_media_path allowed_media_domains async_scheduling async_scheduling_depth
attention_backend attention_config aux_output_config block_size cache_aware_admission_threshold
cache_aware_admission_window checkpoint_prepare_on_startup code_revision collect_detailed_traces compilation_config
config_format convert cp_kv_cache_interleave_size cpu_distributed_timeout_seconds cpu_offload_gb cpu_offload_params
cudagraph_capture_sizes cudagraph_metrics custom_histogram_buckets data_parallel_address data_parallel_backend
data_parallel_coordinator_startup_timeout_seconds data_parallel_external_lb data_parallel_hybrid_lb
data_parallel_multi_port_external_lb data_parallel_rank data_parallel_rpc_port data_parallel_size
data_parallel_size_local data_parallel_start_rank dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate decode_context_parallel_size default_mm_loras device_ids
diffusion_config disable_chunked_mm_input disable_custom_all_reduce disable_hybrid_kv_cache_manager disable_log_stats
disable_nccl_for_dp_synchronization disable_sliding_window distributed_executor_backend distributed_timeout_seconds
download_dir dp_sync_interval dtype ec_events_config ec_manager_config ec_transfer_config elastic_ep_max_dp_size
enable_batch_sharded_sampling enable_chunked_prefill enable_cumem_allocator enable_dbo enable_elastic_ep
enable_ep_weight_filter enable_eplb enable_expert_parallel enable_extensible_kv_cache enable_fault_tolerance
enable_flashinfer_autotune enable_hc_sp enable_layerwise_nvtx_tracing enable_logging_iteration_details enable_lora
enable_lora_embedding_modules enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint
enable_mfu_metrics enable_mixed_moe_lora_format enable_mm_embeds enable_mm_processor_stats enable_moe_shared_loras
enable_nccl_comm_suspend enable_prefill_hold enable_prefix_caching enable_prompt_embeds enable_return_routed_experts
enable_shm_tensor_arena enable_sleep_mode enable_tower_connector_lora enable_trace_replay encoder_cache_size
enforce_eager engram_config eplb_config expert_placement_strategy fail_on_environ_validation fault_tolerance_config
fully_sharded_loras gdn_prefill_backend generation_config gpu_memory_utilization hf_config_path hf_overrides hf_token
ignore_patterns interleave_mm_strings io_processor_plugin ir_op_priority jit_monitor_mode jit_monitor_verbose
kda_decode_backend kda_prefill_backend kernel_config kv_cache_dtype kv_cache_dtype_skip_layers kv_cache_memory_bytes
kv_cache_metrics kv_cache_metrics_sample kv_events_config kv_offloading_backend kv_offloading_size
kv_sharing_fast_prefill kv_transfer_config language_model_only limit_mm_per_prompt linear_backend load_format log_level
logging_config logits_processors logprobs_mode long_prefill_token_threshold long_prefill_token_threshold_adaptive
lora_dtype lora_split_k_reduction lora_target_modules mamba_backend mamba_block_size mamba_cache_dtype
mamba_cache_philox_rounds mamba_config mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm masked_token_ids
master_addr master_port max_async_kv_loads_per_step max_cpu_loras max_cudagraph_capture_size max_expert_lora_rank
max_logprobs max_lora_cls_labels max_lora_rank max_loras max_model_len max_num_active_seqs max_num_batched_tokens
max_num_inflight_kv_loads max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens max_num_seqs
max_parallel_loading_workers media_io_kwargs mm_device_do_normalize mm_encoder_attn_backend mm_encoder_attn_dtype
mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_every_wrap mm_encoder_fp8_scale_save_margin
mm_encoder_fp8_scale_save_path mm_encoder_only mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb
mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_processor_kwargs mm_shm_cache_buffer_name
mm_shm_cache_max_object_size_mb mm_tensor_ipc model model_class_overrides model_impl model_loader_extra_config
model_share_config model_weights moe_backend monokernel nnodes node_rank num_gpu_blocks_override numa_bind
numa_bind_cpus numa_bind_nodes offload_backend offload_group_size offload_num_in_group offload_params
offload_prefetch_step optimization_level otlp_traces_endpoint override_generation_config per_request_spec_decode_metrics
performance_mode pipeline_parallel_size pooler_config pp_microbatch_min_tokens prefill_context_parallel_size
prefill_hold_max_wait prefill_hold_ttft_weight prefill_schedule_interval prefix_cache_retention_interval
prefix_caching_hash_algo prefix_match_unit profiler_config pt_load_map_location quantization quantization_config
ray_workers_use_nsight reasoning_config reasoning_parser reasoning_parser_plugin release_weight_page_cache
renderer_num_workers replayssm_buffer_len return_sampling_mask revision runner safetensors_load_strategy
safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_cls scheduler_reserve_full_isl
scheduling_policy seed served_model_name show_hidden_metrics_for_version shuffle_safetensors_files shutdown_timeout
skip_mm_profiling skip_tokenizer_init sleep_mode_backend sleep_mode_offload_cudagraph sleep_preserve_parameter_names
sparse_indexer_topk_backend spec_method spec_model spec_tokens specialize_active_lora speculative_config stream_interval
structured_outputs_config swa_bounded_replay tensor_parallel_size tokenizer tokenizer_mode tokenizer_revision
tokens_only trust_remote_code ubatch_size use_fp64_gumbel use_replayssm use_tqdm_on_load video_pruning_method
video_pruning_rate watchdog_config watermark watermark_config weight_transfer_config worker_cls worker_extension_cls
"""
ARGUMENT_NAMES = tuple(_NAMES.split())
