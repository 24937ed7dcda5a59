"""Models, options and verdicts that the benchmarks share."""

import argparse
import os
import time
from pathlib import Path
from typing import Any

from vllm_plugin_zero.cli.harness import Comparison
from vllm_plugin_zero.config import ZeroConfig

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
HOST_BOUND_VOCAB = 512


def parse_arguments(
    description: str | None,
    parts: list[str],
    usual: list[str] | None = None,
    **numbers: int,
) -> argparse.Namespace:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=usual or parts)
    for name, default in (numbers or {"repeats": 7}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    return arguments


def download(model: str) -> str:
    """The folder of a model's main branch.

    vLLM would ask for the branch's commit, whose files some mirrors do not list.
    """
    from huggingface_hub import hf_hub_download, list_repo_files

    names = [name for name in list_repo_files(model) if "/" not in name]
    paths = [hf_hub_download(model, name) for name in names]
    return str(Path(paths[0]).parent)


def byte_tokenizer(eos: int = 2) -> Any:
    """One token for each byte, so that characters often span several tokens."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {symbol: index for index, symbol in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=alphabet[eos]
    )


def served_host_bound_model(folder: Path) -> str:
    """With a tokenizer, as a server needs."""
    path = host_bound_model(folder / "served", vocab=256)
    byte_tokenizer().save_pretrained(path)
    return path


def host_bound_model(
    folder: Path, layers: int = 2, vocab: int = HOST_BOUND_VOCAB, hidden: int = 64
) -> str:
    """A model so small that the host sets the pace, as it does on a fast GPU."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=16384,
    )
    LlamaForCausalLM(config).save_pretrained(path := folder / f"host-bound-{layers}")
    return str(path)


def engine_kwargs(model: str, **overrides: Any) -> dict[str, Any]:
    config = ZeroConfig(model, max_num_seqs=32, max_model_len=1024)
    tokenless = os.path.isdir(model)
    # Prefill is timed apart and subtracted, so it must cost the same each time.
    fixed = {"enable_prefix_caching": False, "skip_tokenizer_init": tokenless}
    return config.llm_kwargs() | fixed | overrides


def weight_counts(model: Any) -> tuple[int, int]:
    """Of a Llama's LM head, and of its layers."""
    heads = 2 * (model.num_attention_heads + model.num_key_value_heads) * model.head_dim
    layer = model.hidden_size * (heads + 3 * model.intermediate_size)
    return model.vocab_size * model.hidden_size, model.num_hidden_layers * layer


def kv_bytes_per_token(model: Any) -> int:
    head = getattr(model, "head_dim", model.hidden_size // model.num_attention_heads)
    return 4 * model.num_hidden_layers * model.num_key_value_heads * head


def read_seconds(size: int) -> float:
    """The best time that PyTorch takes to read `size` bytes, on all cores."""
    import torch

    data, times = torch.ones(size // 4), []
    for _ in range(8):
        start = time.perf_counter()
        data.sum()
        times.append(time.perf_counter() - start)
    return min(times)


def result(comparison: Comparison, workload: str, mode: str) -> dict[str, Any]:
    rows = comparison.results()
    return next(row for row in rows if (row["workload"], row["mode"]) == (workload, mode))


def publish(comparison: Comparison, folder: Path, name: str) -> None:
    print(f"\n{name}\n{comparison.table()}")
    comparison.save(folder / f"{name}.json", benchmark=name)


def verdict(
    what: str, value: float, at_least: float | None = None, at_most: float | None = None
) -> None:
    met = (at_least is None or value >= at_least) and (
        at_most is None or value <= at_most
    )
    wanted = f"at least {at_least}" if at_most is None else f"at most {at_most}"
    print(f"{'met   ' if met else 'MISSED'} {what}: {value:.3g} (wanted {wanted})")


def rpc(llm: Any, method: str, *args: Any) -> Any:
    """For `EngineProcess.call`: the first worker's answer."""
    return llm.collective_rpc(method, args=args)[0]
