"""Mixed-precision search: choosing a scheme for each layer so that a model fits a size."""
