path: Qwen/Qwen2.5-3B-Instruct
