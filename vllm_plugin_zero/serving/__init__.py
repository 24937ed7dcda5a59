"""Patches to how vLLM admits, stops and ends requests, with the switch on or off."""
