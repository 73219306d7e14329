# DAPO on GSM8K: a wider upper clip, a penalty near the length limit, and only groups that teach something.
#
#   rlcore train dapo data.path=train.jsonl eval.sets.test.path=test.jsonl
defaults: [gsm8k, _self_]

algorithm:
  name: dapo
  dynamic_sampling:
    part: accuracy
train:
  minibatches: 4
