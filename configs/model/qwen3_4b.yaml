path: Qwen/Qwen3-4B
