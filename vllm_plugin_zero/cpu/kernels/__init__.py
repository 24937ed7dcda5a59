"""Numba kernels, each beside the function that launches it on tensors."""
