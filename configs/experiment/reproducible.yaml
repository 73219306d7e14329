# @package _global_
# For comparing runs: fp32, and kernels that give the same result each time.
model:
  dtype: float32
train:
  deterministic: true
