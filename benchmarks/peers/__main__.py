"""The CPU platform against its peers, in turns. Run benchmarks/peers/install.sh first."""

from collections.abc import Iterable
from contextlib import closing
from itertools import product
from operator import attrgetter, methodcaller
from statistics import median

from benchmarks import common
from benchmarks.peers.accuracy import accuracy
from benchmarks.peers.race import WIDTHS, Race
from vllm_plugin_zero.cli.engine_process import Workload
from vllm_plugin_zero.cli.harness import random_workload

_READ_BYTES = 1 << 30  # Far more than any cache holds.


def plain_workloads(race: Race) -> dict[str, tuple[Workload, float]]:
    """Each with the speed-up over llama.cpp that is wanted."""
    # One token past whole blocks, so that a cached prompt costs each engine one step.
    return {
        "batch-1": (race.random(1, 33, race.steps), 1.1),
        "batch-8": (race.random(8, 33, race.steps // 2), 1.3),
        "batch-32": (race.random(32, 33, race.steps // 4), 1.3),
        "prefill-512": (race.random(1, 512, 1), 1.1),
    }


def against_llama_cpp(race: Race, titles: list[str]) -> None:
    plain = plain_workloads(race)
    with race.started("ours", *race.rivals) as peers:
        for title in titles:
            workload, wanted = plain[title]
            race.run(title, {name: (peer, workload) for name, peer in peers.items()})
            if workload.output_len > 1 and peers["ours"].call(attrgetter("uncached")) > 1:
                raise RuntimeError(f"{title}: prompts missed the cache, so prefill ran")
            race.judge(title, "ours", race.rivals, wanted)
            if title == "batch-1":
                size = peers["ours"].call(methodcaller("weight_bytes"))
                read = 1e3 * common.read_seconds(_READ_BYTES) * size / _READ_BYTES
                ms = median(r.ms_per_token for r in race.comparison.runs[title]["ours"])
                print(
                    f"       {ms / read:.2f} times one read of the weights, {read:.3g} ms"
                )


def openvino(race: Race) -> None:
    workload, title = race.random(1, 512, 1), "prefill-512 beside OpenVINO"
    with race.started("ours", "OpenVINO") as peers:
        race.run(title, {name: (peer, workload) for name, peer in peers.items()})
    race.judge(title, "ours", ["OpenVINO"], 1.0)


def memory(race: Race) -> None:
    """In new engines, since the system may take back pages from one that has idled."""
    with closing(race.start("ours")) as ours:
        for workload, _ in plain_workloads(race).values():
            ours.warm_up(workload)
        resident = ours.resident_bytes()
        weights = ours.call(methodcaller("weight_bytes"))
    # vLLM's own footprint: the same engine and tokenizer, with next to no model.
    model = common.served_host_bound_model(race.args.out)
    with closing(race.start("empty", model)) as empty:
        empty.warm_up(random_workload(1, 8, 4, 256))
        footprint = empty.resident_bytes()
    parts = {"weights": weights, "cache": race.kv_bytes, "vLLM": footprint}
    needed = ", ".join(f"{name} {size / 1e6:.0f}" for name, size in parts.items())
    what = f"{resident / 1e6:.0f} MB resident, over {needed}"
    common.verdict(what, resident / sum(parts.values()), at_most=1.1)


MODELS = {"small": (common.SMALL, 64), "large": (common.LARGE, 16)}
PLAIN = "batch-1", "batch-8", "batch-32", "prefill-512"
OTHERS = {
    "accuracy": accuracy,
    "openvino": openvino,
    "memory": memory,
}


def main() -> None:
    parts = [*PLAIN, *OTHERS]
    args = common.parse_arguments(__doc__, [*MODELS, *WIDTHS, *parts], repeats=3)

    def asked(names: Iterable[str]) -> list[str]:
        return [name for name in names if name in args.only] or [*names]

    for model, width in product(asked(MODELS), asked(WIDTHS)):
        race = Race(args, *MODELS[model], width)
        print(f"\n{race.name}, {width} bits")
        try:
            if titles := [title for title in asked(parts) if title in PLAIN]:
                against_llama_cpp(race, titles)
            for measure in filter(None, map(OTHERS.get, asked(parts))):
                measure(race)
        finally:
            race.publish()


if __name__ == "__main__":
    main()
