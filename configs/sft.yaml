# Supervised fine-tuning on rows of {"prompt": ..., "response": ...} or {"messages": [...]}:
#
#   rlcore train sft data.path=train.jsonl eval.sets.test.path=test.jsonl
#
# To try it, use builtin:ages-train and builtin:ages-heldout as the paths.
defaults:
  - model: smollm2_135m
  - _self_

data:
  path: ???
algorithm:
  name: sft
optim:
  lr: 2e-5
  schedule: cosine
