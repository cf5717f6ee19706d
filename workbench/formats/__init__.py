"""How compressed weights are laid out in files."""
