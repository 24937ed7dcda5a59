"""vLLM's quantisation interfaces, on our integer kernels."""
