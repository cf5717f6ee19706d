"""The compressed-tensors format, which transformers, vLLM and SGLang read."""
