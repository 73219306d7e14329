# GRPO on GSM8K, with the settings for which AReaL reports a peak of 79.6% on the test set. Not yet reproduced.
# AReaL also lets samples be two steps old; here they are fresh. The prompt and the number of epochs are rlcore's.
#
#   rlcore train gsm8k_grpo data.path=train.jsonl eval.sets.test.path=test.jsonl
defaults:
  - model: qwen2_5_1500m
  - _self_

data:
  path: ???
  prompt_key: question
  prompt_suffix: ' Put the final answer in \boxed{}.'
  reply_format: boxed
algorithm:
  group_size: 4
  clip_low: 0.4
  clip_high: 0.4
  behave_imp_weight_cap: 5
rollout:
  max_new_tokens: 1024
train:
  epochs: 10
  prompts_per_step: 256
optim:
  lr: 1.7e-5
  weight_decay: 0.017
eval:
  every: 10
