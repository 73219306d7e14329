path: deepseek-ai/DeepSeek-V3
