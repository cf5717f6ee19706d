"""Carrying out a recipe that trains."""
