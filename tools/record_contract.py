"""Writes the installed vLLM's digests to digests.json, and says what to review."""

import json
from typing import get_args

from vllm_plugin_zero.upstream import source
from vllm_plugin_zero.upstream.contract import DIGESTS, Part, changed, entries
from vllm_plugin_zero.upstream.releases import SUPPORTED, installed_release


def main() -> None:
    current = {str(e): source.digest(e.module, e.name) for e in entries()}
    missing = [name for name, digest in current.items() if digest is None]
    if missing and installed_release() == SUPPORTED[-1]:  # An older one may lack a model.
        raise SystemExit(f"vLLM {installed_release()} lacks {', '.join(missing)}")
    for part in get_args(Part):
        for entry in changed(part):
            print(f"Review {entry}: {entry.feature} ({part})")
    recorded = json.loads(DIGESTS.read_text("utf-8")) | {installed_release(): current}
    kept = {release: recorded[release] for release in SUPPORTED if release in recorded}
    DIGESTS.write_text(json.dumps(kept, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main()
