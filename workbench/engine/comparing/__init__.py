"""Finished checkpoints side by side, whoever made them."""
