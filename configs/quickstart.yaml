# SmolLM2-135M learns to pick the right person's age out of three, in minutes on a laptop.
defaults:
  - model: smollm2_135m
  - _self_

data:
  path: builtin:ages-train
reward:
  name: exact
rollout:
  max_new_tokens: 4
train:
  steps: 36
  prompts_per_step: 8
optim:
  lr: 2e-5
eval:
  every: 12
  sets:
    heldout:
      path: builtin:ages-heldout
