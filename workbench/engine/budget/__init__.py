"""Choosing a scheme for each layer, to lose least within a size."""
