# Qwen3-30B-A3B on GSM8K, for 16 GPUs of 80 GB. In bf16, engine and trainer send some tokens to different experts,
# which the decoupled PPO loss and its cap correct for.
#
#   rlcore train moe data.path=train.jsonl eval.sets.test.path=test.jsonl
defaults:
  - decoupled_ppo
  - override model: qwen3_30b_a3b
  - _self_

parallel:
  tp: 2
  pp: 2
  ep: 8
rollout:
  tp: 4
  max_new_tokens: 2048
train:
  recompute: true
  offload: true
optim:
  lr: 1e-6
