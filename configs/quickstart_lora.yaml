# The quick start with a LoRA adapter on every linear layer. An adapter wants a higher learning rate.
defaults: [quickstart, _self_]

model:
  lora:
    rank: 16
train:
  steps: 24
optim:
  lr: 2e-4
