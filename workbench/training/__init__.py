"""Recipes that train: distillation, fine-tuning and gradual pruning."""
