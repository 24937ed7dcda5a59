"""vLLM's private names, and all that differs between its releases.

No other package names either, which `make lint` checks. Code here probes for a feature
and never compares version numbers. docs/releases.md says how to add a release.
"""
