# DPO on rows of {"prompt": ..., "chosen": ..., "rejected": ...}:
#
#   rlcore train dpo data.path=train.jsonl eval.sets.test.path=test.jsonl
#
# To try it, use builtin:ages-train and builtin:ages-heldout as the paths.
defaults:
  - model: smollm2_135m
  - _self_

data:
  path: ???
algorithm:
  name: dpo
optim:
  lr: 5e-6
  schedule: cosine
