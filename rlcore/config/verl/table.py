"""verl's keys, each with its counterpart in a recipe or the reason why it has none.

Both the error messages and the tables in docs/migrating.md are made from these rows. They follow the configs of the
PPO trainer in verl 0.9.1, and also have some names of earlier releases.

A name that starts with `actor.`, `ref.`, `rollout.` or `model.` lies under `actor_rollout_ref`. A `*` stands for any
text. A name without one comes first, and then the first pattern that matches.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

VERSION = "0.9.1"


@dataclass(frozen=True)
class Row:
    names: str  # verl's, separated by spaces
    keys: str = ""  # rlcore's, likewise; empty if there is no counterpart
    note: str = ""  # in Markdown
    # For single values of verl's key, the overrides that mean the same. An empty text means that none is needed.
    values: Mapping[str, str] = field(default_factory=dict)
    # The counterpart's value for any other one. It also gets all the verl keys that the user has given.
    convert: Callable[[str, Mapping[str, str]], object] | None = None
    switch: str = ""  # a flag of verl's; if that is false, verl ignores this key


def _same(names: str, key: str, note: str = "", values: Mapping[str, str] | None = None) -> Row:
    return Row(names, key, note, values or {}, lambda value, _: value)


def _switch(names: str, overrides: str, note: str = "") -> Row:
    """A flag of verl's that is off by default, as its counterpart is."""
    keys = " ".join(each.partition("=")[0] for each in overrides.split())
    return Row(names, keys, note, {"true": overrides, "false": ""})


def _none(names: str, why: str) -> Row:
    return Row(names, note=why)


def _if_switched_on(name: str, switch: str, key: str) -> Row:
    """A value that verl reads only if a flag is true. In a recipe, the value alone would switch the feature on."""
    note = f"Leave it out unless `{switch.rpartition('.')[2]}` is true."
    return Row(name, key, note, convert=lambda value, _: value, switch=switch)


def _minibatches(value: str, given: Mapping[str, str]) -> int:
    return max(1, int(given["data.train_batch_size"]) // int(value))


def _microbatch_tokens(value: str, given: Mapping[str, str]) -> int:
    return int(value) * int(given.get("actor_rollout_ref.actor.megatron.context_parallel_size", 1))


def _one_file(value: str, _: Mapping[str, str]) -> str | None:
    return None if value.startswith("[") else value


_KL_ESTIMATORS = {"kl": "k1", "k1": "k1", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_LAYOUT = {
    "tensor_model_parallel_size": "tp",
    "context_parallel_size": "cp",
    "pipeline_model_parallel_size": "pp",
    "expert_model_parallel_size": "ep",
}


def _optimizer(theirs: str, ours: str) -> list[Row]:
    return [
        _same(f"{theirs}.lr_warmup_steps", f"{ours}.warmup_steps", values={"-1": ""}),
        Row(f"{theirs}.lr_warmup_steps_ratio", f"{ours}.warmup_steps", "Multiply the ratio by the run's steps."),
        Row(
            f"{theirs}.lr_decay_style {theirs}.lr_scheduler_type {theirs}.warmup_style",
            f"{ours}.schedule",
            values={name: f"{ours}.schedule={name}" for name in ("constant", "linear", "cosine")},
        ),
        _same(f"{theirs}.override_optimizer_config.optimizer_cpu_offload", f"{ours}.offload"),
    ]


_DATA = [
    Row(
        "data.train_files",
        "data.path data.sets.NAME.path",
        "For a list of files, give each file a set with a name of your choice.",
        convert=_one_file,
    ),
    Row("data.val_files", "eval.sets.NAME.path", "Give each file a set with a name of your choice."),
    _same("data.train_batch_size", "train.prompts_per_step"),
    _same("data.max_prompt_length rollout.prompt_length", "data.max_prompt_tokens"),
    _same("data.max_response_length rollout.response_length", "rollout.max_new_tokens"),
    _same("data.filter_overlong_prompts", "data.drop_overlong"),
    _same("data.reward_fn_key", "data.source_key"),
    _same("data.train_max_samples", "data.max_rows", "rlcore takes the first rows, not random ones.", {"-1": ""}),
    Row("data.val_max_samples", "eval.sets.NAME.max_rows", "rlcore takes the first rows, not random ones."),
    Row("data.apply_chat_template_kwargs data.apply_chat_template_kwargs.*", "data.chat_template_args"),
    Row("data.custom_cls.*", "data.loader", "Name a function that returns the rows, not a class."),
    _same(
        "data.seed rollout.seed actor.data_loader_seed actor.megatron.seed",
        "train.seed",
        "One seed sets the order of the rows and every sample.",
        {"null": ""},
    ),
]

_MODEL = [
    _same("model.path", "model.path"),
    Row("model.lora_adapter_path", "model.path", "Name the adapter's folder as the model. It is merged into its base."),
    _same("model.trust_remote_code data.trust_remote_code", "model.trust_remote_code"),
    Row("model.custom_chat_template", "model.chat_template"),
    Row("model.override_config model.override_config.*", "model.config_overrides"),
    _same("actor.megatron.dtype rollout.dtype", "model.dtype", "It applies to trainer and engine alike."),
    _same("model.lora.rank model.lora_rank", "model.lora.rank"),
    _same("model.lora.alpha model.lora_alpha", "model.lora.alpha"),
    Row(
        "model.lora.target_modules model.target_modules",
        "model.lora.targets",
        "List the layers by their Hugging Face names, such as `q_proj`.",
    ),
    _same("model.use_fused_kernels actor.use_fused_kernels", "model.fuse"),
]

_REWARD = [
    Row(
        "reward.custom_reward_function.path reward.custom_reward_function.name custom_reward_function.path "
        "custom_reward_function.name",
        "reward.name",
        "Join the path and the name, as in `reward.name=score.py:compute_score`. The function needs no change.",
    ),
    Row("reward.custom_reward_function.reward_kwargs* custom_reward_function.reward_kwargs*", "reward.args"),
    _same("reward.num_workers reward_model.num_workers", "reward.concurrency"),
    _same("reward.reward_model.model_path reward_model.model.path", "reward.model.path"),
    Row("reward.reward_model.enable reward_model.enable", "reward.model.path", "Naming the model switches it on."),
    _switch(
        "reward.reward_model.enable_resource_pool reward_model.enable_resource_pool", "reward.model.placement=separate"
    ),
    _switch("*.overlong_buffer*.enable", "algorithm.overlong_penalty=1"),
    _same("*.overlong_buffer*.penalty_factor", "algorithm.overlong_penalty", "Leave it out unless `enable` is true."),
    _same("*.overlong_buffer*.len", "algorithm.overlong_tokens", "Leave it out unless `enable` is true."),
]

_ALGORITHM = [
    Row(
        "algorithm.adv_estimator",
        "algorithm.name algorithm.advantage",
        "`algorithm.advantage` also takes a function of your own.",
        {
            "grpo": "algorithm.name=grpo",
            "gae": "algorithm.name=ppo",
            "rloo": "algorithm.advantage=rloo",
            "reinforce_plus_plus": "algorithm.name=reinforce_pp",
        },
    ),
    Row(
        "algorithm.norm_adv_by_std_in_grpo",
        "algorithm.advantage",
        values={"true": "", "false": "algorithm.advantage=dr_grpo"},
    ),
    _same("rollout.n", "algorithm.group_size"),
    _same("algorithm.lam", "algorithm.gae_lambda"),
    Row(
        "actor.policy_loss.loss_mode",
        "algorithm.loss",
        "`algorithm.loss` also takes a function of your own; the cookbook has CISPO.",
        {"vanilla": "", "gspo": "algorithm.loss=gspo"},
    ),
    Row(
        "actor.loss_agg_mode",
        "algorithm.aggregation",
        values={
            "token-mean": "algorithm.aggregation=token",
            "seq-mean-token-mean": "algorithm.aggregation=sequence",
            "seq-mean-token-sum": "algorithm.aggregation=sequence_sum",
            "seq-mean-token-sum-norm": "algorithm.aggregation=constant",
        },
    ),
    Row(
        "actor.clip_ratio",
        "algorithm.clip_low algorithm.clip_high",
        "verl's clipped loss reads this key only if `clip_ratio_low` or `clip_ratio_high` is null.",
    ),
    _same("actor.clip_ratio_low", "algorithm.clip_low"),
    _same("actor.clip_ratio_high", "algorithm.clip_high"),
    _same("actor.clip_ratio_c", "algorithm.dual_clip"),
    _same("actor.entropy_coeff", "algorithm.entropy_coef"),
    _switch("actor.use_kl_loss", "algorithm.kl_in=loss", "The KL term is on when `algorithm.kl_coef` is above 0."),
    _switch(
        "algorithm.use_kl_in_reward", "algorithm.kl_in=reward", "The KL term is on when `algorithm.kl_coef` is above 0."
    ),
    _if_switched_on("actor.kl_loss_coef", "actor.use_kl_loss", "algorithm.kl_coef"),
    _if_switched_on("algorithm.kl_ctrl.kl_coef", "algorithm.use_kl_in_reward", "algorithm.kl_coef"),
    Row(
        "actor.kl_loss_type algorithm.kl_penalty",
        "algorithm.kl_estimator",
        values={name: f"algorithm.kl_estimator={own}" for name, own in _KL_ESTIMATORS.items()},
    ),
    Row(
        "algorithm.kl_ctrl.type algorithm.kl_ctrl.target_kl",
        "algorithm.kl_target",
        "A target makes the coefficient adapt. verl's is per token and rlcore's is per reply, so multiply it by the "
        "mean reply length.",
    ),
    _same("algorithm.kl_ctrl.horizon", "algorithm.kl_horizon"),
    Row(
        "algorithm.rollout_correction.rollout_is",
        "algorithm.behave_imp_weight_mode",
        "rlcore weights tokens, not whole sequences.",
        {"token": "algorithm.behave_imp_weight_mode=clamp", "null": "algorithm.behave_imp_weight_mode=none"},
    ),
    _same("algorithm.rollout_correction.rollout_is_threshold", "algorithm.behave_imp_weight_cap"),
    _same("algorithm.filter_groups.enable", "algorithm.dynamic_sampling.enabled"),
    _same(
        "algorithm.filter_groups.metric",
        "algorithm.dynamic_sampling.part",
        values={"acc": "algorithm.dynamic_sampling.part=accuracy", "reward": "", "seq_reward": ""},
    ),
    Row(
        "algorithm.filter_groups.max_num_gen_batches",
        "algorithm.dynamic_sampling.retries",
        "That is 1 less than verl's value, because it counts only the rounds after the first. There is always a limit.",
        convert=lambda value, _: int(value) - 1 if int(value) > 0 else None,
    ),
    Row("data.gen_batch_size", "algorithm.dynamic_sampling.oversample", "Divide it by `train_batch_size`."),
]

_UPDATE = [
    Row(
        "actor.ppo_mini_batch_size",
        "train.minibatches",
        "That is a count, not a size: `train_batch_size` divided by `ppo_mini_batch_size`.",
        convert=_minibatches,
    ),
    _same("actor.ppo_epochs", "train.update_epochs"),
    Row(
        "actor.ppo_max_token_len_per_gpu",
        "train.max_tokens_per_microbatch",
        "That is verl's value times `context_parallel_size`. Without the key, rlcore takes the most that fits.",
        convert=_microbatch_tokens,
    ),
    *(_same(f"actor.optim.{name}", f"optim.{name}") for name in ("lr", "betas", "weight_decay")),
    _same("actor.optim.clip_grad actor.grad_clip", "optim.clip_grad"),
    *_optimizer("actor.optim", "optim"),
]

_CRITIC = [
    Row("critic.enable", "algorithm.name", "`algorithm.name=ppo` trains a critic."),
    _same("critic.model.path", "critic.path"),
    _same("critic.cliprange_value", "critic.value_clip"),
    _same("critic.grad_clip", "critic.optim.clip_grad"),
    Row(
        "trainer.critic_warmup",
        "critic.warmup_steps",
        "That is 1 less than verl's value, which is the first step that updates the policy.",
        {"0": "", "1": ""},
        lambda value, _: int(value) - 1,
    ),
    *_optimizer("critic.optim", "critic.optim"),
    Row(
        "critic.megatron.*_parallel_size",
        "critic.parallel",
        "A critic has the policy's layout unless you set `critic.placement=separate`.",
    ),
]

_LAYOUT_AND_MEMORY = [
    *(_same(f"actor.megatron.{name}", f"parallel.{own}") for name, own in _LAYOUT.items()),
    _same("actor.ulysses_sequence_parallel_size actor.fsdp_config.ulysses_sequence_parallel_size", "parallel.cp"),
    _same("actor.megatron.virtual_pipeline_model_parallel_size", "parallel.vpp", values={"null": ""}),
    _same("actor.megatron.expert_tensor_parallel_size", "parallel.expert_tp", values={"null": ""}),
    _same("actor.megatron.sequence_parallel", "parallel.sequence_parallel", "Leave it out if `parallel.tp` is 1."),
    _same("actor.megatron.use_megatron_fsdp", "parallel.shard_parameters"),
    Row(
        "actor.megatron.override_transformer_config.num_layers_in_*",
        "parallel.stage_layers",
        "List the number of layers of every stage.",
    ),
    Row(
        "actor.megatron.override_transformer_config.recompute_granularity",
        "train.recompute",
        values={"full": "train.recompute=true", "selective": "train.recompute=selective", "null": ""},
    ),
    _same("model.enable_gradient_checkpointing", "train.recompute", "verl's Megatron engine ignores this key."),
    _switch(
        "*.param_offload *.grad_offload *.optimizer_offload",
        "train.offload=true",
        "This one key moves every idle model and its optimizer to host memory.",
    ),
    _same("actor.megatron.override_transformer_config.moe_aux_loss_coeff", "train.load_balancing_coef"),
]

_ROLLOUT = [
    Row("rollout.name", "rollout.engine", "The engines are vLLM and a built-in one.", {"vllm": "rollout.engine=vllm"}),
    *(_same(f"rollout.{name}", f"rollout.{name}") for name in ("temperature", "ignore_eos")),
    _same("rollout.top_k", "rollout.top_k", values={"-1": ""}),
    _same("rollout.top_p", "rollout.top_p", "A value below 1 also needs `rollout.top_k`."),
    _same("rollout.tensor_model_parallel_size", "rollout.tp"),
    _same("rollout.expert_parallel_size", "rollout.ep", "It must be 1 or equal to `rollout.tp`."),
    _same("rollout.max_num_seqs", "rollout.max_batch_size"),
    *(
        _same(f"rollout.{name}", f"rollout.vllm.{name}")
        for name in ("gpu_memory_utilization", "enforce_eager", "max_num_batched_tokens", "enable_chunked_prefill")
    ),
    Row(
        "rollout.engine_kwargs.vllm* rollout.enable_prefix_caching rollout.cudagraph_capture_sizes "
        "rollout.scheduling_policy rollout.disable_log_stats",
        "rollout.vllm",
        "That block takes vLLM's own engine arguments.",
    ),
    _same(
        "rollout.checkpoint_engine.update_weights_bucket_megabytes rollout.update_weights_bucket_megabytes",
        "rollout.sync_bucket_mib",
        "A rank needs memory for up to four buckets.",
    ),
    _same("rollout.enable_rollout_routing_replay", "rollout.replay_routing"),
    Row(
        "actor.megatron.router_replay.mode actor.router_replay.mode",
        "rollout.replay_routing",
        "rlcore replays only the engine's routes.",
        {"R3": "rollout.replay_routing=true", "disabled": ""},
    ),
    Row(
        "actor_rollout_ref.hybrid_engine",
        "rollout.placement",
        values={"true": "", "false": "rollout.placement=separate"},
    ),
    Row(
        "trainer.v1.trainer_mode",
        "rollout.placement rollout.max_staleness",
        "An asynchronous run needs separate engines, and `rollout.max_staleness` above 0.",
        {"sync": "", "separate_async": "rollout.placement=separate"},
    ),
    Row("trainer.v1.sampler.max_off_policy_threshold", "rollout.max_staleness", "It counts training steps."),
    Row("rollout.nnodes rollout.n_gpus_per_node", "rollout.replicas", "Divide the engines' GPUs by `rollout.tp`."),
    Row(
        "rollout.multi_turn.enable rollout.agent.default_agent_loop rollout.agent.agent_loop_config_path",
        "workflow.name",
        "Name a function that plays an episode, or run your agent as a program with `workflow.name=command`.",
    ),
    _same("rollout.multi_turn.max_assistant_turns", "workflow.max_turns"),
    Row("rollout.agent.num_workers", "workflow.processes", "It counts the processes of each node."),
]

_EVALUATION = [
    _same("trainer.test_freq", "eval.every", values={"-1": "eval.every=0"}),
    _same("rollout.val_kwargs.n", "eval.passes"),
    *(_same(f"rollout.val_kwargs.{name}", f"eval.{name}") for name in ("temperature", "top_p")),
    _same("rollout.val_kwargs.top_k", "eval.top_k", values={"-1": ""}),
    Row("rollout.val_kwargs.do_sample", "eval.temperature", "An evaluation is greedy unless you set a temperature."),
]

_RUN = [
    _same("trainer.total_epochs", "train.epochs"),
    _same("trainer.total_training_steps", "train.steps", values={"null": ""}),
    _same("trainer.default_local_dir", "run.dir"),
    _same("trainer.save_freq", "checkpoint.every", values={"-1": "checkpoint.enabled=false"}),
    _same("trainer.max_actor_ckpt_to_keep trainer.max_critic_ckpt_to_keep", "checkpoint.keep"),
    _same("actor.checkpoint.async_save", "checkpoint.overlap"),
    Row("trainer.resume_mode", "run.dir", "A run resumes whenever this folder holds a checkpoint."),
    Row("trainer.resume_from_path", "checkpoint.start_from", "It takes rlcore's checkpoints, not verl's."),
    Row(
        "trainer.logger",
        "log.wandb.project log.tensorboard log.custom",
        "The console and TensorBoard are on by default, and a project's name switches on W&B.",
    ),
    _same("trainer.project_name", "log.wandb.project", "Leave it out unless you log to W&B."),
    _same("trainer.experiment_name", "log.wandb.name", "Leave it out unless you log to W&B."),
    _same("global_profiler.steps", "run.profile_steps", values={"null": ""}),
    Row("*.nccl_timeout", "run.deadline", "That block has a limit for each kind of call."),
    _same("trainer.device", "ray.device"),
    _same("ray_kwargs.ray_init.address", "ray.address"),
]

_DISTILLATION = [
    _same("distillation.teacher_models.teacher_model.model_path", "teacher.path"),
    Row(
        "distillation.enabled distillation.distillation_loss.use_task_rewards",
        "algorithm.name algorithm.teacher_coef",
        "`algorithm.name=distill` learns from the teacher alone, and `algorithm.teacher_coef` adds it to rewards.",
    ),
    _same("distillation.distillation_loss.distillation_loss_coef", "algorithm.teacher_coef"),
    Row(
        "distillation.distillation_loss.*",
        "algorithm.teacher_kl",
        "`sampled` is verl's `k1` with `use_policy_gradient`. `exact` is the reverse KL over the whole vocabulary.",
    ),
    Row(
        "distillation.teacher_key distillation.teacher_models.*.key distillation.teacher_models.*.model_path",
        "data.sets.NAME.teacher.path",
        "Each data set can name its own teacher.",
    ),
    Row(
        "distillation.*",
        "teacher.placement teacher.parallel",
        "The trainer runs a teacher, so it has no engine and no engine settings.",
    ),
]

WITH_COUNTERPART = {
    "Data": _DATA,
    "Model": _MODEL,
    "Reward": _REWARD,
    "Algorithm": _ALGORITHM,
    "Update": _UPDATE,
    "Critic": _CRITIC,
    "Layout and memory": _LAYOUT_AND_MEMORY,
    "Generation and agents": _ROLLOUT,
    "Evaluation": _EVALUATION,
    "Run, checkpoints and logs": _RUN,
    "Teachers": _DISTILLATION,
}

NOT_NEEDED = [
    _none(
        "trainer.nnodes trainer.n_gpus_per_node",
        "A run uses all the GPUs that its launcher gives it. To use fewer, set `parallel.dp`.",
    ),
    _none("model_engine *.strategy", "The trainer is always Megatron."),
    _none(
        "*.use_dynamic_bsz *.ppo_micro_batch_size* *.log_prob_* critic.forward_* critic.ppo_max_token_len_per_gpu",
        "Every model's micro-batches are packed by tokens, up to `train.max_tokens_per_microbatch`.",
    ),
    _none("*.use_remove_padding *.pad_*", "Sequences are never padded."),
    _none("actor.use_prefix_grouper", "A group's samples always share the computation of their prompt."),
    _none("trainer.balance_batch", "A batch is always balanced over the data-parallel ranks."),
    _none("actor.shuffle", "The groups are always shuffled before each further pass over a batch."),
    _none(
        "data.truncation", "A prompt is never cut. A long one is an error, unless you set `data.drop_overlong=true`."
    ),
    _none("data.return_*", "A workflow or a reward can always read the whole row."),
    _none(
        "rollout.mode", "Engines always serve requests as they come. Asynchronous training is `rollout.max_staleness`."
    ),
    _none("rollout.do_sample rollout.calculate_log_probs", "Training always samples, and records the log-probs."),
    _none("rollout.max_model_len", "It follows from the longest prompt and the limits on replies."),
    _none(
        "rollout.free_cache_engine rollout.multi_stage_wake_up rollout.load_format rollout.layered_summon "
        "rollout.logprobs_mode rollout.skip_tokenizer_init rollout.checkpoint_engine.*",
        "rlcore decides how the engine gets its weights, frees its memory and reports log-probs.",
    ),
    _none(
        "*.use_mbridge *.vanilla_mbridge *.use_dist_checkpointing *.dist_checkpointing_*",
        "`model.path` loads a Hugging Face model at any layout, so there is nothing to convert.",
    ),
    _none(
        "*.checkpoint.* *_optim_fully_reshardable* trainer.del_local_ckpt_after_load",
        "A checkpoint always holds the whole state, and resumes at any layout.",
    ),
    _none("trainer.val_before_train", "A run with `eval.sets` always evaluates before its first step."),
    _none("trainer.val_only", "The command `rlcore eval` evaluates without training."),
    _none(
        "trainer.rollout_data_dir trainer.validation_data_dir trainer.log_val_generations rollout.trace.*",
        "A run writes training samples to `samples/` in its folder, and `rlcore eval` writes every held-out sample.",
    ),
    _none("actor.calculate_entropy *.entropy_from_logits_* *.entropy_checkpointing", "The entropy is always logged."),
    _none("ref.*", "The reference is a frozen copy of the policy, on the same ranks and with the same layout."),
    _none(
        "reward.reward_manager* reward_model.reward_manager reward_model.reward_loop_* *.reward_kwargs*",
        "rlcore calls the reward function itself. DAPO's length penalty is `algorithm.overlong_penalty`.",
    ),
    _none(
        "data.*_workers data.val_batch_size data.validation_shuffle *.use_shm transfer_queue.* ray_kwargs.* "
        "trainer.ray_wait_register_center_timeout trainer.use_v1 trainer.use_legacy_worker_impl *.rollout_n *._target_",
        "It configures a part of verl's own machinery.",
    ),
]

MISSING_FEATURES = [
    _none(
        "data.image_* data.video_key data.audio_key data.mm_processor_kwargs* *.freeze_vision_*",
        "rlcore trains on text only.",
    ),
    _none("*.qat* rollout.quantization*", "rlcore neither trains nor samples with quantized weights."),
    _none("*.mtp*", "There is no multi-token prediction, and no speculative decoding."),
    _none(
        "*.fsdp_config.* critic.fsdp.* critic.ulysses_sequence_parallel_size",
        "There is no FSDP back end. `parallel.shard_parameters=true` shards the weights in a similar way.",
    ),
    _none(
        "actor.optim.* critic.optim.optimizer* critic.optim.override_optimizer_config* critic.optim.lr_*_* "
        "critic.optim.min_lr* critic.optim.muon_* critic.optim.use_* critic.optim.*_dtype "
        "critic.optim.total_training_steps critic.optim.weight_decay_incr_style critic.optim.num_cycles "
        "critic.optim.zero_indexed_step",
        "The optimizer is always AdamW with fp32 state. A schedule spans the whole run, and decays towards 0.",
    ),
    _none(
        "actor.policy_loss.* actor.tau_* actor.loss_scale_factor actor.calculate_sum_pi_squared algorithm.use_pf_ppo "
        "algorithm.pf_ppo.* algorithm.rollout_correction.*",
        "That variant is not built in. `algorithm.loss` and `algorithm.advantage` take functions of your own.",
    ),
    _none(
        "critic.ppo_mini_batch_size critic.ppo_epochs critic.shuffle critic.data_loader_seed critic.loss_*",
        "The critic takes the policy's mini-batches and epochs, and its loss is a mean over tokens.",
    ),
    _none(
        "data.tokenizer *.tokenizer_path *.hf_config_path",
        "The tokenizer and the config come from the model's own folder.",
    ),
    _none("*.external_lib", "Add an architecture with `model.families` or `model.trust_remote_code`."),
    _none(
        "model.lora.* model.exclude_modules",
        "A LoRA adapter has only a rank, an alpha and target layers.",
    ),
    _none("critic.model.*", "A critic has only a path and a revision, and all its weights are trained."),
    _none(
        "*.megatron.* *.use_torch_compile model.use_liger model.fused_kernel_options.* model.tiled_mlp.* "
        "model.enable_activation_offload",
        "rlcore passes no options through to Megatron, and picks the kernels by `model.kernels` and `model.fuse`.",
    ),
    _none(
        "rollout.engine_kwargs.* rollout.data_parallel_size rollout.pipeline_model_parallel_size "
        "rollout.disaggregation.* rollout.router_config_path",
        "Engines are independent replicas of vLLM or the built-in engine, each split only by `rollout.tp`.",
    ),
    _none(
        "rollout.over_sample_rate trainer.v1.* algorithm.filter_groups.max_inflight_gen_batches",
        "The one setting for generating ahead of training is `rollout.max_staleness`.",
    ),
    _none("rollout.full_determinism", "`train.deterministic` does not reach vLLM's own kernels."),
    _none(
        "rollout.multi_turn.* rollout.agent.* data.tool_config_path data.function_tool_path",
        "Your agent or workflow runs its own tools, and is named in `workflow.name`.",
    ),
    _none("sandbox_fusion.* *.sandbox_fusion.*", "There is no sandbox. Call yours from the reward function."),
    _none(
        "reward.reward_model.* reward_model.*",
        "The trainer runs a reward model, so it has no engine. Its settings are in `reward.model`.",
    ),
    _none(
        "global_profiler.* *.profiler.* rollout.prometheus.* rollout.moe_load_balance_metrics_interval",
        "The only profiler is PyTorch's, which `run.profile_steps` switches on.",
    ),
    _none(
        "trainer.default_hdfs_dir trainer.checkpoint_callback_class trainer.esi_redundant_time",
        "Checkpoints go to the run's folder. `run.max_minutes` saves one before a time limit.",
    ),
    _none("skip.*", "To generate once and train on those samples again, use `buffer.store` with `run.mode`."),
]

ROWS = [*(row for rows in WITH_COUNTERPART.values() for row in rows), *NOT_NEEDED, *MISSING_FEATURES]
