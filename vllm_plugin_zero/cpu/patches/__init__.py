"""Patches that the CPU platform needs. Each module has an `apply()`."""
