"""GGUF files: their header, and how a transformers model and its tokenizer are written in one."""
