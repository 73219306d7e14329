# RLOO on GSM8K: each sample's baseline is the mean of its siblings.
#
#   rlcore train rloo data.path=train.jsonl eval.sets.test.path=test.jsonl
defaults: [gsm8k, _self_]

algorithm:
  name: rloo
  group_size: 4
  kl_coef: 0.001
