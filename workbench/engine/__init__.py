"""Carrying a plan out, one block at a time."""
