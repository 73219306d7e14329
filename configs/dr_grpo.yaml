# Dr. GRPO on GSM8K: no division by a group's spread or a reply's length.
#
#   rlcore train dr_grpo data.path=train.jsonl eval.sets.test.path=test.jsonl
defaults: [gsm8k, _self_]

algorithm:
  name: dr_grpo
