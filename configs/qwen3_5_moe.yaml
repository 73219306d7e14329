# Qwen3.5-35B-A3B, for 16 GPUs of 80 GB. Sized by `rlcore plan`; it has never run on a GPU.
# Install flash-linear-attention first: without its kernels, the recurrent layers train in plain PyTorch.
#
#   rlcore train qwen3_5_moe data.path=train.jsonl eval.sets.test.path=test.jsonl
#   rlcore plan qwen3_5_moe --devices 16 --memory 80
defaults:
  - decoupled_ppo
  - override model: qwen3_5_35b_a3b
  - _self_

parallel:
  tp: 2
  ep: 8
rollout:
  tp: 2
  max_new_tokens: 8192
  kv_cache_gib: 14
train:
  prompts_per_step: 128
  minibatches: 4
  recompute: true
  offload: true
optim:
  lr: 1e-6
