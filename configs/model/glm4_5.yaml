path: zai-org/GLM-4.5
