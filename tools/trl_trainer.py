"""TRL's `GRPOTrainer` for the races, with the chosen fast options and without the defaults that only cost it time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from rlcore.compat.vllm import run_on_any_cpu
from rlcore.compat.vllm_models import use_native_model_classes
from tools.trl_options import TrlOptions

_ON_CPU = not torch.cuda.is_available()
_GENERATION: dict[str, dict[str, Any]] = {
    "plain": {},
    "static": {"cache_implementation": "static"},
    "continuous": {
        "use_transformers_continuous_batching": True,
        # Only whole pages are shared, and the default page of 256 tokens is longer than these prompts.
        "transformers_continuous_batching_config": {"page_size": 32, "num_blocks": 512, "max_batch_tokens": 512},
    },
    "vllm": {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": 512,
        "vllm_importance_sampling_correction": False,  # TRL's other ways to generate have none either
    },
}


def grpo_trainer(
    options: TrlOptions,
    folder: Path,
    *,
    model: str,
    dtype: str,
    rows: Sequence[dict[str, Any]],
    prompts_per_step: int,
    reward: Callable[..., list[float]],
    callback: TrainerCallback,
    master_weights: bool = False,
    **settings: Any,
) -> GRPOTrainer:
    """It takes `rows` once, in their order. `master_weights` are fp32, and `settings` are those of `GRPOConfig`."""
    autocast = master_weights and dtype == "bfloat16"
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=_ON_CPU,
        bf16=autocast,  # on top of bf16 weights it only costs time
        gradient_checkpointing=False,
        pad_to_multiple_of=None,  # with sdpa, the default pads each prompt and each reply to 128 tokens, even on CPUs
        per_device_train_batch_size=options.microbatch,
        gradient_accumulation_steps=prompts_per_step * settings["num_generations"] // options.microbatch,
        torch_compile=options.compile,
        use_liger_kernel=options.liger,
        max_steps=len(rows) // prompts_per_step,
        shuffle_dataset=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **_GENERATION[options.generation.removesuffix("-compiled")],
        **settings,
    )
    policy = AutoModelForCausalLM.from_pretrained(
        model, dtype="float32" if autocast else dtype, attn_implementation=options.attention
    )
    with _starting_vllm(options, dtype, config.seed) if config.use_vllm else nullcontext():
        return GRPOTrainer(
            model=policy,
            processing_class=AutoTokenizer.from_pretrained(model, padding_side="left"),
            reward_funcs=reward,
            args=config,
            train_dataset=Dataset.from_list(list(rows)),
            callbacks=[callback],
        )


def never_stopping(options: TrlOptions, new_tokens: int) -> dict[str, Any]:
    """The `generation_kwargs` with which each reply has exactly that length."""
    if options.generation.startswith("vllm"):
        return {"ignore_eos": True, "stop_token_ids": []}
    return {"eos_token_id": -1} if options.generation == "continuous" else {"min_new_tokens": new_tokens}


def greedy_replies(trainer: GRPOTrainer, chats: Sequence[Any]) -> list[str]:
    """By the trainer's own way to generate. Its `evaluate` would sample, and spend a forward pass on a loss."""
    if trainer.use_vllm:
        greedy = patch.object(trainer.vllm_generation, "temperature", 0.0)
    else:
        greedy = patch.object(trainer.generation_config, "do_sample", False)
    with greedy:
        replies, *_ = trainer._generate_single_turn(*trainer._tokenize_prompts(list(chats)), num_generations=1)
    return list(trainer.processing_class.batch_decode(replies, skip_special_tokens=True))


@contextmanager
def _starting_vllm(options: TrlOptions, dtype: str, seed: int) -> Iterator[None]:
    """TRL's vLLM gets the workarounds that rlcore's has, and the arguments for which TRL has no setting."""
    from trl.generation import vllm_generation

    # Without a dtype, vLLM takes the checkpoint's bf16, which is far slower on a CPU without its instructions.
    arguments = {"dtype": dtype, "seed": seed, "enforce_eager": options.generation == "vllm"}
    if _ON_CPU:
        run_on_any_cpu()
        arguments |= {"block_size": 32, "kv_cache_memory_bytes": 2**29}
    use_native_model_classes()
    build = vllm_generation.LLM
    with patch.object(vllm_generation, "LLM", lambda **trls: build(**trls | arguments)):
        yield
