"""Resolving a recipe against a model: what happens to each layer, and what that will take."""
