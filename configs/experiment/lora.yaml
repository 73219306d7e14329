# @package _global_
# Train an adapter in place of the whole model. It wants a higher learning rate.
model:
  lora:
    rank: 16
optim:
  lr: 1e-4
