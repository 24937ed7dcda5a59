"""Patches that the CPU platform needs."""
