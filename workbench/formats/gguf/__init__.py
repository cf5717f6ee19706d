"""GGUF as an output: its types, the mixes of them that llama-quantize names, and the file for Ollama."""
