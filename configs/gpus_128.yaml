# Qwen3-235B-A22B with DAPO, for 128 GPUs of 80 GB. Sized by `rlcore plan`; it has never run on a GPU.
#
#   rlcore train gpus_128 data.path=dapo-math-17k.parquet eval.sets.aime.path=aime-2024.parquet
#   rlcore plan gpus_128 --devices 128 --memory 80
defaults: [dapo_math, _self_]

model:
  path: Qwen/Qwen3-235B-A22B
parallel:
  tp: 4
  cp: 4
  pp: 8
  ep: 8
algorithm:
  dynamic_sampling:
    oversample: 1.5
rollout:
  tp: 8
  kv_cache_gib: 15
  replay_routing: true
train:
  prompts_per_step: 128
  minibatches: 4
  recompute: selective
optim:
  offload: true
