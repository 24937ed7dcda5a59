"""Time and memory at ten times the usual context and batch."""

from dataclasses import replace

from benchmarks import common
from vllm_plugin_zero.cli.harness import compare, off_and_on, random_workload

OUTPUT_LEN = 256
# Batch size, and mean context while decoding.
SIZES = {"usual": (4, 256), "long": (4, 2560), "wide": (40, 256), "both": (40, 2560)}

if __name__ == "__main__":
    args = common.parse_arguments(__doc__, ["scale"], repeats=3)
    kwargs = common.engine_kwargs(
        common.host_bound_model(args.out),
        max_num_seqs=40,
        max_model_len=4096,
        enable_prefix_caching=True,  # Or the long prefills would drown the decoding.
    )
    workloads = [
        replace(
            random_workload(
                batch, context - OUTPUT_LEN // 2, OUTPUT_LEN, common.HOST_BOUND_VOCAB
            ),
            name=name,
        )
        for name, (batch, context) in SIZES.items()
    ]
    comparison = compare(off_and_on(kwargs), workloads, args.repeats)
    common.publish(comparison, args.out, "scale")
    usual = common.result(comparison, "usual", "on")["tokens_per_second"]
    for name, (_, context) in list(SIZES.items())[1:]:
        growth = usual / common.result(comparison, name, "on")["tokens_per_second"]
        # Attention reads the whole context for each token, whatever the batch.
        common.verdict(f"{name}, time per token", growth, at_most=context / 256)
    off, _, on = (facts["resident_bytes"] for facts in comparison.facts.values())
    common.verdict("MB beyond stock", (on - off) / 1e6, at_most=300)
