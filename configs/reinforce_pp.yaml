# REINFORCE++ on GSM8K: single samples, and advantages whitened over the batch.
#
#   rlcore train reinforce_pp data.path=train.jsonl eval.sets.test.path=test.jsonl
defaults: [gsm8k, _self_]

algorithm:
  name: reinforce_pp
  kl_coef: 0.001
train:
  prompts_per_step: 256
  minibatches: 4
