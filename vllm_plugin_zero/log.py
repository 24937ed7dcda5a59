"""The plugin's logger, named so that vLLM's logging configuration covers it."""

import logging

logger = logging.getLogger("vllm.zero")
