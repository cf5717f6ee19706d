"""One file for each compression method. `base` has the interfaces, and `recipe.catalogue` registers the methods."""
