"""Plain decoding with the switch off and on: speed, memory and start-up."""

from argparse import Namespace
from contextlib import closing
from dataclasses import replace

from benchmarks import common
from vllm_plugin_zero.cli.engine_process import EngineProcess
from vllm_plugin_zero.cli.harness import compare, off_and_on, random_workload

WEIGHT_BYTES = 2 * 134_515_008  # SmolLM2-135M in 16 bits.


def host_bound(args: Namespace) -> None:
    kwargs = common.engine_kwargs(common.host_bound_model(args.out))
    workloads = [random_workload(b, 32, 256, common.HOST_BOUND_VOCAB) for b in (1, 32)]
    comparison = compare(off_and_on(kwargs), workloads, args.repeats)
    common.publish(comparison, args.out, "decode-host-bound")
    for workload, wanted in (("batch 1", 4), ("batch 32", 2.5)):
        speedup = common.result(comparison, workload, "on")["speedup"]
        common.verdict(f"{workload}, speed-up", speedup, at_least=wanted)


def small(args: Namespace) -> None:
    reads: list[float] = []
    comparison = compare(
        off_and_on(common.engine_kwargs(common.SMALL, dtype="bfloat16")),
        [random_workload(batch, 32, 64, 49152) for batch in (1, 8)],
        args.repeats,
        between=lambda: reads.append(common.read_seconds(WEIGHT_BYTES)),
    )
    common.publish(comparison, args.out, "decode-135m")
    row, (off, _, on) = (
        common.result(comparison, "batch 1", "on"),
        comparison.facts.values(),
    )
    common.verdict("batch 1, speed-up", row["speedup"], at_least=1.5)
    if on["device_type"] == "cpu":
        read_ms = 1e3 * min(reads)
        times = row["ms_per_token"] / read_ms
        common.verdict(f"batch 1, times one read ({read_ms:.1f} ms)", times, at_most=2.2)
    extra = (on["resident_bytes"] - off["resident_bytes"]) / 1e6
    common.verdict("MB beyond stock", extra, at_most=300)
    common.verdict(
        "start-up seconds after the import", on["start_up_seconds"], at_most=20
    )


def growth(args: Namespace) -> None:
    """Resident memory over 20,000 requests, after 2,000 to warm up."""
    mode = off_and_on(common.engine_kwargs(common.host_bound_model(args.out)))[-1]
    workload = random_workload(500, 8, 24, common.HOST_BOUND_VOCAB)
    workload = replace(workload, sampling={"temperature": 1, "top_k": 20})
    with closing(EngineProcess(mode)) as engine:
        sizes = []
        for _ in range(22):  # A run serves its prompts twice.
            engine.run(workload)
            sizes.append(engine.resident_bytes() / 1e6)
    common.verdict("MB of growth", sizes[-1] - sizes[1], at_most=10)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (host_bound, small, growth)}
    arguments = common.parse_arguments(__doc__, list(parts))
    for name in arguments.only:
        parts[name](arguments)
