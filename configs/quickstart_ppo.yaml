# The quick start's task, learned by PPO with a critic that starts from the policy.
defaults: [quickstart, _self_]

algorithm:
  name: ppo
  group_size: 4
critic:
  optim:
    lr: 5e-5
train:
  steps: 30
  prompts_per_step: 16
eval:
  every: 10
