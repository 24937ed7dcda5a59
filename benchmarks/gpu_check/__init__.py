"""Tests and benchmarks for a GPU, with no network and within a time limit."""
