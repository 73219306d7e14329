# DAPO with its published sizes, on the DAPO-Math and AIME Parquet files that verl uses. Not yet reproduced.
# The layout is a starting point for 80 GB GPUs, and has never run.
#
#   rlcore train dapo_math data.path=dapo-math-17k.parquet eval.sets.aime.path=aime-2024.parquet
model:
  path: Qwen/Qwen2.5-32B
parallel:
  tp: 8
  pp: 2
  sequence_parallel: true
data:
  path: ???
  deduplicate: true  # the file holds each problem 100 times
  max_prompt_tokens: 2048
  drop_overlong: true
reward:  # +1 or -1 in the paper, which weighs against the overlong penalty as 2 or 0 does
  parts:
    accuracy: {weight: 2}
algorithm:
  name: dapo
  group_size: 16
  overlong_tokens: 4096
  dynamic_sampling:
    part: accuracy
    oversample: 3
    retries: 9
rollout:
  max_new_tokens: 20480
  tp: 4
train:
  epochs: 10
  prompts_per_step: 512
  minibatches: 16
  recompute: true
  offload: true
optim:
  lr: 1e-6
  warmup_steps: 10
eval:  # the AIME file holds each problem 32 times, so one pass gives avg@32
  every: 5
  temperature: 1.0
  top_p: 0.7
