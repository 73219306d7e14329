"""A whole PPO recipe on a tiny random model, for the drills. It has every kind of state that a checkpoint holds."""

import json
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

from rlcore.formats.random_model import CHARACTERS, write_character_tokenizer


def write_tiny_recipe(folder: Path) -> Path:
    write_character_tokenizer(folder / "model")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    disable_progress_bar()
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=len(CHARACTERS), eos_token_id=0)).save_pretrained(folder / "model")
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": f"say {'ab' * size}", "response": "ab"}) + "\n" for size in range(7)))
    (folder / "reward.py").write_text("def digits(response): return sum(map(str.isdigit, response)) / 12")
    recipe = {
        "model": {"path": str(folder / "model"), "dtype": "bfloat16"},
        "parallel": {"threads": 1},
        "data": {"path": str(rows)},
        "reward": {"name": f"{folder / 'reward.py'}:digits"},
        "sft": {"steps": 2, "path": str(rows)},
        "algorithm": {"name": "ppo", "group_size": 4, "kl_coef": 0.1, "kl_target": 0.01},
        "rollout": {"max_new_tokens": 12, "engine": "builtin"},
        "train": {"prompts_per_step": 5},
        "optim": {"lr": 1e-3, "warmup_steps": 4, "schedule": "cosine"},
        "eval": {"every": 5, "sets": {"rows": {"path": str(rows)}}},
    }
    (folder / "tiny.yaml").write_text(json.dumps(recipe))
    return folder / "tiny.yaml"
