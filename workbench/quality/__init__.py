"""KL, perplexity, scores per token and verification, all from the saved files."""
