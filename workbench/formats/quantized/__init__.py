"""Readers of the formats in which other tools release quantized models. Workbench writes none of them."""
