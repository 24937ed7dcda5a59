"""The CPU platform against llama.cpp, vLLM's CPU backend and transformers."""
