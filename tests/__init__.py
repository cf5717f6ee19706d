"""A regular package, since IPython 7 puts another named `tests` on the path, which would win over a namespace."""
