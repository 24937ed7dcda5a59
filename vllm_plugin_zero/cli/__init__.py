"""The `vllm-zero` command."""

import argparse
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    # Imported late: an engine's process imports this package, and needs none of them.
    from vllm_plugin_zero.cli import bench, census, doctor

    parser = argparse.ArgumentParser(prog="vllm-zero", description=__doc__)
    commands = parser.add_subparsers(required=True)
    bench.add_parser(commands)
    doctor.add_parser(commands)
    census.add_parser(commands)
    args, rest = parser.parse_known_args(argv)
    try:
        return args.run(args, rest)
    except (ValueError, RuntimeError, OSError) as error:
        print(f"vllm-zero: {error}", file=sys.stderr)
        return 2
