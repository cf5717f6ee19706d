"""The innermost loops. Each has a plain torch form that defines it, and fused forms for CPUs and for CUDA."""
