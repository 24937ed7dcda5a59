"""The stages of a plain round, and what all stages build on."""
