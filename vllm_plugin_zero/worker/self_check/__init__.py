"""Compares rounds with stock steps at start-up, on made-up requests."""
