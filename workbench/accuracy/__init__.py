"""Accuracy on tasks: reading them, having a model answer them, and scoring the answers."""
