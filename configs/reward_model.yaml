# PPO against a learned reward, on rows of {"prompt": ...}. The KL keeps the policy where that reward can be trusted.
#
#   rlcore train reward_model data.path=prompts.jsonl reward.model.path=<a sequence classifier>
defaults:
  - model: smollm2_135m
  - _self_

data:
  path: ???
reward:
  model:
    path: ???
algorithm:
  name: ppo
  gae_lambda: 0.95
  kl_coef: 0.05
  kl_target: 6
train:
  prompts_per_step: 64
  minibatches: 2
  update_epochs: 2
