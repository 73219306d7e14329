# @package _global_
# The same result with less activation memory, in more time.
train:
  recompute: true
  max_tokens_per_microbatch: 1024
