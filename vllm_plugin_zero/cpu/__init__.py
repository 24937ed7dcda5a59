"""The CPU device: what lets the PyPI wheel of vLLM run without a GPU."""
