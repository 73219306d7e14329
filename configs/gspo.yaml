# GSPO on GSM8K: one importance ratio per reply.
#
#   rlcore train gspo data.path=train.jsonl eval.sets.test.path=test.jsonl
defaults: [gsm8k, _self_]

algorithm:
  name: gspo
train:
  minibatches: 4
