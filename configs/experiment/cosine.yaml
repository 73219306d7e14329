# @package _global_
# A learning rate that warms up, and then decays.
optim:
  schedule: cosine
  warmup_steps: 10
