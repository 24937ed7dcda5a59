"""Patches that mend faults of vLLM on our platforms.

Each has a test that fails once a supported release no longer needs the patch.
"""
