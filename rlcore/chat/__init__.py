"""Text, token ids and tool calls, as a model's tokenizer and chat template write them."""
