# Qwen2.5-7B, trained whole on one card of 80 GB, with the optimizer's state in host memory. The machine needs 128 GB of
# that. Sized by `rlcore plan`; it has never run on a GPU.
#
#   rlcore train gpu_80gb_7b data.path=train.jsonl eval.sets.test.path=test.jsonl
#   rlcore plan gpu_80gb_7b --devices 1 --memory 80
defaults:
  - decoupled_ppo
  - override model: qwen2_5_7b
  - _self_

rollout:
  max_new_tokens: 1024
  kv_cache_gib: 13
train:
  recompute: selective
optim:
  lr: 1e-6
  offload: true
