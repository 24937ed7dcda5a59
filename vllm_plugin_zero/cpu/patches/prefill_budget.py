"""Notes whether the user left the size of prefill chunks open.

vLLM fills in its default before any platform hook runs, and keeps no trace of having
done so. A user who asks for exactly the default must still get it.
"""

from typing import Any

from vllm.engine.arg_utils import EngineArgs

from vllm_plugin_zero.hijack import Original, patches
from vllm_plugin_zero.upstream import names

# In `additional_config`, if the user left the size of prefill chunks open.
TIMED_PREFILL = "_zero_timed_prefill"


@patches(EngineArgs, names.SET_DEFAULT_BUDGETS)
def _set_defaults(
    original: Original, self: EngineArgs, *args: Any, **kwargs: Any
) -> None:
    if isinstance(self.additional_config, dict) and not (
        self.max_num_batched_tokens
        or self.max_num_scheduled_tokens
        or self.long_prefill_token_threshold
    ):
        self.additional_config = self.additional_config | {TIMED_PREFILL: True}
    original(self, *args, **kwargs)
