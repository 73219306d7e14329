# PPO on GSM8K, with the settings for which verl reports 56.7% on the test set. Not yet reproduced.
#
#   rlcore train gsm8k_ppo data.path=train.jsonl eval.sets.test.path=test.jsonl
defaults:
  - model: qwen2_5_500m
  - _self_

data:
  path: ???
  prompt_key: question
  prompt_suffix: ' Let''s think step by step and output the final answer after "####".'
  max_prompt_tokens: 512
reward:
  name: gsm8k_strict
algorithm:
  name: ppo
  kl_coef: 0.001
rollout:
  max_new_tokens: 512
train:
  epochs: 15
  prompts_per_step: 256
  minibatches: 4
optim:
  lr: 1e-6
critic:
  optim:
    lr: 1e-5
