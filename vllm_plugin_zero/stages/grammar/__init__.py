"""Structured output: the stage, and the worker's own matchers."""
