"""Reading stored models: Hugging Face folders and Megatron-Core checkpoints."""
