path: moonshotai/Kimi-K2-Instruct
