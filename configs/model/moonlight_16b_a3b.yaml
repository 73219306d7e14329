path: moonshotai/Moonlight-16B-A3B-Instruct
