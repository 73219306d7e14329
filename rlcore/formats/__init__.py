"""What is stored: Hugging Face folders, Megatron-Core's format, a run's checkpoints, and reaching a database."""
