"""Structural pruning: cuts that remove experts, blocks or neurons, and leave a stock model of a smaller shape."""
