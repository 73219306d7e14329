path: Qwen/Qwen3.5-9B
