# LoRA on Qwen3-0.6B, for one card of 11 GB. Most of those lack bf16. Sized by `rlcore plan`; it has never run on a GPU.
#
#   rlcore train gpu_11gb data.path=train.jsonl eval.sets.test.path=test.jsonl
#   rlcore plan gpu_11gb --devices 1 --memory 11
defaults:
  - decoupled_ppo
  - override model: qwen3_600m
  - _self_

model:
  dtype: float32
  lora: {rank: 16}
rollout:
  max_new_tokens: 512
  kv_cache_gib: 4
train:
  recompute: true
optim:
  lr: 3e-5
