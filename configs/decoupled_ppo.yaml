# GRPO on GSM8K with the decoupled PPO loss, which corrects for the gap between engine and trainer.
#
#   rlcore train decoupled_ppo data.path=train.jsonl eval.sets.test.path=test.jsonl
defaults: [gsm8k, _self_]

algorithm:
  behave_imp_weight_cap: 5
