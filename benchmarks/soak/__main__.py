"""Soaks a server for 20 minutes, beside one with the switch off for its memory."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks import common
from benchmarks.soak.server import soak
from benchmarks.soak.traffic import NGRAM


def main() -> bool:
    args = common.parse_arguments(__doc__, ["default", "ngram"], seconds=1200)
    flags = NGRAM if args.only[0] == "ngram" else ()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        runs = [
            pool.submit(soak, args.out / f"soak-{switch}", switch, flags, args.seconds)
            for switch in "01"
        ]
        off, on = (run.result() for run in runs)
    (args.out / "soak.json").write_text(json.dumps({"off": off, "on": on}, indent=2))
    limits = {
        "wrong answers": (on["outcomes"].get("wrong", 0), 0),
        "share of KV blocks still held": (on["blocks_held"], 0),
        "MB gained in the second half": (
            on["late_growth_mb"],
            off["late_growth_mb"] + 20,
        ),
    }
    for what, (value, limit) in limits.items():
        common.verdict(what, value, at_most=limit)
    common.verdict("right answers", on["outcomes"]["right"], at_least=5000)
    common.verdict("drafts accepted", accepted := on["stats"]["accepted"], at_least=1)
    return accepted > 0 and all(value <= limit for value, limit in limits.values())


if __name__ == "__main__":
    sys.exit(not main())
