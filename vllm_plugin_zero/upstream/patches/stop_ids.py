"""Makes every end-of-sequence id stop an answer in an in-process engine.

`SamplingParams` derives its sets of stop ids on construction, and vLLM adds the ids of
generation_config.json later. An engine in another process decodes the request, and so
derives the sets again. With `VLLM_ENABLE_V1_MULTIPROCESSING=0` nothing does.
"""

from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core_client import InprocClient

from vllm_plugin_zero.hijack import Original, patches


@patches(InprocClient, "add_request")
def _add_request(
    original: Original, self: InprocClient, request: EngineCoreRequest
) -> None:
    if (params := request.sampling_params) is not None:
        stop_ids = frozenset(params.stop_token_ids or ())
        params._stop_token_ids_set = stop_ids
        # A new set, since a shallow clone shares the old one with the caller's object.
        params._all_stop_token_ids = params.all_stop_token_ids | stop_ids
    original(self, request)
