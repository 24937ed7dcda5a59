"""A mixture of experts against a dense model that reads as many bytes for a token."""

from dataclasses import replace

from transformers import Qwen3Config, Qwen3MoeConfig

from benchmarks import common
from vllm_plugin_zero.cli.harness import compare, off_and_on, random_workload

# Qwen3-30B-A3B's layers, but fewer of them and with fewer experts.
SHAPE = {
    "vocab_size": 4096,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "dtype": "bfloat16",
}
EXPERTS, CHOSEN, WIDTH = 32, 8, 768
CONFIGS = {
    "dense": Qwen3Config(
        architectures=["Qwen3ForCausalLM"], intermediate_size=CHOSEN * WIDTH, **SHAPE
    ),
    "experts": Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        num_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        moe_intermediate_size=WIDTH,
        **SHAPE,
    ),
}


def main() -> None:
    args, modes = common.parse_arguments(__doc__, ["experts"]), []
    for name, config in CONFIGS.items():
        config.save_pretrained(folder := args.out / name)
        kwargs = common.engine_kwargs(str(folder), load_format="dummy")
        modes.append(replace(off_and_on(kwargs)[-1], name=name))
    workload = random_workload(1, 8, 64, CONFIGS["dense"].vocab_size)
    comparison = compare(modes, [workload], args.repeats)
    common.publish(comparison, args.out, "experts")
    ratio = 1 / common.result(comparison, workload.name, "experts")["speedup"]
    common.verdict("a round, against the dense model's", ratio, at_most=1.3)


if __name__ == "__main__":
    main()
