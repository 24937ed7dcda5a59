"""vLLM's speculators as stages. Their state is shared with stock steps."""
