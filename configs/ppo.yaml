# PPO on GSM8K, with a KL in the reward.
#
#   rlcore train ppo data.path=train.jsonl eval.sets.test.path=test.jsonl
defaults: [gsm8k, _self_]

algorithm:
  name: ppo
  kl_coef: 0.001
train:
  prompts_per_step: 256
  minibatches: 4
optim:
  lr: 1e-6
