"""All that subclasses vLLM or reaches into its runner, for both devices."""
