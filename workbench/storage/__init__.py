"""Checkpoints on disk and on the Hub: lazy tensors, shards, side files and safe replacement of folders."""
