"""The training loop, evaluation and run state. No Megatron, vLLM or Ray."""
