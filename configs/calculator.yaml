# GRPO on GSM8K, with a calculator that the model calls in its own tool-call format.
#
#   rlcore train calculator data.path=train.jsonl eval.sets.test.path=test.jsonl model=qwen3_600m
defaults: [gsm8k, _self_]

workflow:
  name: calculator
  max_turns: 6
  max_tokens: 1024
