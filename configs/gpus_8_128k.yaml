# Qwen3-8B on questions about long documents, at 131,072 tokens, for 8 GPUs of 80 GB. Sized by `rlcore plan`; it has
# never run on a GPU. A row is {"prompt": "<the document and the question>", "answer": "<a short text or a number>"}.
#
#   rlcore train gpus_8_128k data.path=train.jsonl eval.sets.test.path=test.jsonl
#   rlcore plan gpus_8_128k --devices 8 --memory 80
defaults:
  - model: qwen3_8b
  - _self_

model:
  config_overrides:  # YaRN, which takes the model from the 32,768 tokens of its training to four times as many
    rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
    max_position_embeddings: 131072
parallel:
  tp: 2
  cp: 4
  sequence_parallel: true
data:
  path: ???
  max_prompt_tokens: 114688
  drop_overlong: true
  reply_format: boxed
  system_prompt: 'Answer from the document. Put your final answer in \boxed{}.'
algorithm:
  behave_imp_weight_cap: 5
rollout:
  tp: 4
  max_new_tokens: 16384
  kv_cache_gib: 64
train:
  minibatches: 2
  recompute: true
  offload: true
optim:
  lr: 1e-6
  warmup_steps: 5
