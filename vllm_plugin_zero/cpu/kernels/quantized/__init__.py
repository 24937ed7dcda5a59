"""Kernels for 8-bit and 4-bit weights, which multiply in integers."""
