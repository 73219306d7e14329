# GRPO on GSM8K's JSONL files, whose rows are {"question": ..., "answer": "... #### 72"}:
#
#   rlcore train gsm8k data.path=train.jsonl eval.sets.test.path=test.jsonl
#
# The 135M model runs on a laptop but solves few problems. With a GPU, add model=smollm2_1700m.
defaults:
  - model: smollm2_135m
  - _self_

data:
  path: ???
  prompt_key: question
  reply_format: hashes
  system_prompt: 'Solve the problem step by step. End with a line of the form: #### <number>'
reward:
  name: math
rollout:
  max_new_tokens: 320
optim:
  lr: 3e-6
  warmup_steps: 5
