# Qwen3-30B-A3B with DAPO at 32,768 tokens, for 32 GPUs of 80 GB. Sized by `rlcore plan`; it has never run on a GPU.
#
#   rlcore train gpus_32_32k data.path=dapo-math-17k.parquet eval.sets.aime.path=aime-2024.parquet
#   rlcore plan gpus_32_32k --devices 32 --memory 80
defaults: [dapo_math, _self_]

model:
  path: Qwen/Qwen3-30B-A3B
parallel:
  tp: 4
  cp: 2
  pp: 1
  ep: 8
algorithm:
  dynamic_sampling:
    oversample: 1.5
rollout:
  max_new_tokens: 30720
  kv_cache_gib: 54
  max_batch_size: 512
  replay_routing: true
train:
  prompts_per_step: 128
  minibatches: 4
  recompute: selective
