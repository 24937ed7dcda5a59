"""What one request with a costly option does to 15 plain requests in its batch."""

import time
from contextlib import closing
from functools import partial
from importlib import import_module
from statistics import median
from typing import Any

from benchmarks import common, schemas
from vllm_plugin_zero.cli.engine_process import EngineProcess
from vllm_plugin_zero.cli.harness import off_and_on, random_workload, take_turns

VOCAB, TOKENS = 49152, 256
# The last request's options, and the most that the others' time may grow by.
NEIGHBOURS: dict[str, tuple[dict[str, Any], float]] = {
    "plain": ({}, 1),
    "penalty": ({"repetition_penalty": 1.1}, 1.2),
    "logprobs": ({"logprobs": 1}, 1.2),
    "JSON": ({"json": schemas.REQUESTS["long string"][1]}, 1.25),
}


def plain_seconds(llm: Any, options: dict[str, Any]) -> float:
    """The time that the 15 plain requests take, while the last one runs throughout."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

    if "json" in options:
        options = {"structured_outputs": StructuredOutputsParams(**options)}
    engine, prompts = llm.llm_engine, random_workload(16, 32, TOKENS, VOCAB).prompts
    # The last one comes first, since its grammar may have to be compiled.
    for index, prompt in reversed([*enumerate(prompts)]):
        params = SamplingParams(
            temperature=0,
            max_tokens=TOKENS * (4 if index == 15 else 1),
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            **options if index == 15 else {},
        )
        engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
        while index == 15 and not engine.step():
            pass
    start, running = time.perf_counter(), 15
    while running:
        finished = [output.request_id for output in engine.step() if output.finished]
        if "15" in finished:
            raise RuntimeError("the neighbour ended before the plain requests")
        running -= len(finished)
    seconds = time.perf_counter() - start
    engine.abort_request(["15"])
    return seconds


def main() -> None:
    args = common.parse_arguments(__doc__, ["on", "off"], repeats=15)
    model = common.host_bound_model(args.out / "large-vocabulary", vocab=VOCAB)
    kwargs = common.engine_kwargs(
        model, tokenizer=common.SMALL, skip_tokenizer_init=False, max_model_len=2048
    )
    for mode in (mode for mode in off_and_on(kwargs) if mode.name in args.only):
        with closing(EngineProcess(mode)) as engine:

            def run(options: dict[str, Any], turn: int) -> float:
                return engine.call(plain_seconds, options)

            contestants = {
                n: partial(run, options) for n, (options, _) in NEIGHBOURS.items()
            }
            times = take_turns(contestants, args.repeats)
        plain = times.pop("plain")
        print(f"\nswitch {mode.name}: {1e3 * median(plain) / TOKENS:.2f} ms a plain step")
        for name, seconds in times.items():
            ratio = median(a / b for a, b in zip(seconds, plain, strict=True))
            if mode.name == "on":
                common.verdict(f"beside {name}", ratio, at_most=NEIGHBOURS[name][1])
            else:
                print(f"       beside {name}: {ratio:.3g}")


if __name__ == "__main__":
    # The engine's process finds a function by its module's real name.
    import_module("benchmarks.neighbours").main()
