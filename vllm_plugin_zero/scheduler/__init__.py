"""The engine's process: which requests burst in each step, and for how long."""
