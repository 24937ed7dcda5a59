"""The time that an H100 needs for a model's passes, from what they read and compute."""

from typing import Any, NamedTuple

from vllm_plugin_zero.metrics.cards import CARDS


class Rates(NamedTuple):
    bytes_per_second: float
    flops: float
    launch_seconds: float  # For each kernel and copy, also inside a graph.


# What well-tuned kernels are taken to reach, and the data sheet's limits.
H100 = Rates(2.8e12, 600e12, 3e-6)
_CARD = CARDS["h100"]
H100_LIMITS = Rates(_CARD.gigabytes_per_second * 1e9, _CARD.teraflops * 1e12, 0.0)
# A Triton program, even one that returns at once, and a byte over PCIe 5.
PROGRAM_SECONDS, HOST_BYTE_SECONDS = 1e-9, 1 / 50e9
_BYTES = 2  # Of a weight, a key or a value.
_LAUNCHES_IN_A_LAYER = 10


class Load(NamedTuple):
    """The size of one pass."""

    tokens: float  # With padding.
    context: float = 0  # Tokens whose keys and values are read, over all requests.
    pairs: float = 0  # Of a query and a key.
    states: float = 0  # Recurrent states that are read or written.


class Costs(NamedTuple):
    weights: int  # Without the embedding and the output head.
    head_weights: int
    kv_bytes: float  # For each token of context.
    pair_flops: int
    state_bytes: int
    vocab_size: int
    launches: int  # About as many as a pass has.

    @classmethod
    def of(cls, config: Any) -> "Costs":
        """For a Llama, a Qwen3, or a Qwen3.5 with its gated delta layers."""
        delta = getattr(config, "layer_types", []).count("linear_attention")
        return cls._of_layers(config, config.num_hidden_layers - delta, delta)

    @classmethod
    def of_drafter(cls, config: Any) -> "Costs":
        """An EAGLE-3 or MTP head: one layer, after a product that joins its inputs."""
        layer = cls._of_layers(config, 1, 0)
        vocabulary = getattr(config, "draft_vocab_size", config.vocab_size)
        return layer._replace(
            vocab_size=vocabulary,
            weights=layer.weights + 2 * config.hidden_size**2,
            head_weights=vocabulary * config.hidden_size,
        )

    @classmethod
    def _of_layers(cls, config: Any, attention: int, delta: int) -> "Costs":
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        gate = queries * hasattr(config, "linear_key_head_dim")
        columns = attention * (2 * queries + gate + 2 * keys)
        columns += (attention + delta) * 3 * config.intermediate_size
        state = 0
        if delta:
            values = config.linear_num_value_heads * config.linear_value_head_dim
            delta_keys = config.linear_num_key_heads * config.linear_key_head_dim
            columns += delta * (2 * delta_keys + 3 * values)
            state = 4 * delta * values * config.linear_key_head_dim  # In float32.
        hidden = config.hidden_size
        kv_bytes, pair_flops = attention * 2 * keys * _BYTES, attention * 4 * queries
        weights = hidden * columns, hidden * config.vocab_size
        launches = _LAUNCHES_IN_A_LAYER * (attention + delta)
        return cls(*weights, kv_bytes, pair_flops, state, config.vocab_size, launches)

    def forward_seconds(self, load: Load, rates: Rates) -> float:
        moved = _BYTES * self.weights + self.kv_bytes * load.context
        moved += self.state_bytes * load.states
        flops = 2 * self.weights * load.tokens + self.pair_flops * load.pairs
        return moved / rates.bytes_per_second + flops / rates.flops

    def head_seconds(self, rows: float, rates: Rates, share: float = 1) -> float:
        """`share` of its bytes are read."""
        each = share * _BYTES / rates.bytes_per_second + 2 * rows / rates.flops
        return self.head_weights * each

    def sampling_seconds(self, rows: float, copies: bool, truncates: bool) -> float:
        """A draw reads the logits, or a copy in float32. A temperature and top-p then
        each read and write that copy."""
        each = (2 + 4 + 4 if copies else 2) + 16 * truncates
        return rows * self.vocab_size * each / H100.bytes_per_second

    def pass_seconds(self, load: Load) -> float:
        """Of a greedy step that scores all its tokens, with its launches."""
        return (
            self.forward_seconds(load, H100)
            + self.head_seconds(load.tokens, H100)
            + self.sampling_seconds(load.tokens, copies=False, truncates=False)
            + self.launches * H100.launch_seconds
        )
