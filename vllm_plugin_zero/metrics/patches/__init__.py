"""Patches that carry measurements out of vLLM. Each module has an `apply()`."""
