"""What would become of a model on this machine, told from its configuration alone."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_plugin_zero.cli.engine_flags import parse


class Verdict(NamedTuple):
    outcome: str  # "burst", "stock step" or "refused"
    reason: str


def judge(model: str, flags: Sequence[str]) -> Verdict:
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    from vllm_plugin_zero.cpu.refusals import refusal_within
    from vllm_plugin_zero.engine.eligibility import config_blocker

    parsed = parse(flags, (), {"model": model})
    try:
        arguments = EngineArgs.from_cli_args(parsed)
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:  # vLLM raises many kinds.
        if (refusal := refusal_within(error)) is None:
            raise ValueError(f"vLLM cannot configure {model}: {error}") from None
        return Verdict("refused", refusal)
    if (reason := config_blocker(config)) is not None:
        return Verdict("stock step", reason)
    return Verdict(
        "burst",
        "nothing in its configuration prevents it; start-up checks the loaded model",
    )
