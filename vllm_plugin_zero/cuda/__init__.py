"""The CUDA device: a dedicated stream, CUDA graphs and Triton kernels."""
