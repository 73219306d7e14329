# @package _global_
# Two small steps, to see that a recipe runs.
train:
  steps: 2
  epochs: null
  prompts_per_step: 2
  minibatches: 1
