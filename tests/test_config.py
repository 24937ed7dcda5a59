import pytest
from vllm import LLM

from tests.engines import greedy
from tests.models import EOS, save_model
from vllm_plugin_zero.config import Switches, ZeroConfig, is_zero_no_thread


def test_defaults():
    assert Switches.from_env({}) == Switches(False, False, 16, 10.0, False, False)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1", "TRUE", " yes ", "On"], True),
        (["0", "False", "NO\n", "off", "", " "], False),
    ],
)
def test_booleans(texts, expected):
    for text in texts:
        assert Switches.from_env({"VLLM_ZERO_OVERHEAD": text}).overhead is expected


def test_numbers():
    switches = Switches.from_env(
        {"VLLM_ZERO_MAX_ROUNDS": " 4", "VLLM_ZERO_BURST_MS": "2.5"}
    )
    assert (switches.max_rounds, switches.burst_ms) == (4, 2.5)


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("VLLM_ZERO_OVERHEAD", "2"),
        ("VLLM_ZERO_NO_THREAD", "maybe"),
        ("VLLM_LATENCY_DEBUG", "y"),
        *(("VLLM_ZERO_MAX_ROUNDS", text) for text in ("0", "-1", "1.5", "257", "many")),
        *(("VLLM_ZERO_BURST_MS", text) for text in ("-1.0", "nan", "inf", "10ms")),
    ],
)
def test_a_bad_switch_is_named(variable, text):
    with pytest.raises(ValueError, match=f"{variable}='?{text}.* must be"):
        Switches.from_env({variable: text})


@pytest.mark.parametrize(("overhead", "expected"), [("1", True), ("0", False)])
def test_no_thread_matters_only_with_the_first_switch(monkeypatch, overhead, expected):
    monkeypatch.setenv("VLLM_ZERO_OVERHEAD", overhead)
    monkeypatch.setenv("VLLM_ZERO_NO_THREAD", "1")
    assert is_zero_no_thread() is expected


def test_from_a_folder(llama):
    config = ZeroConfig(llama)
    assert (config.max_num_batched_tokens, config.max_num_seqs) == (16384, 512)
    assert (config.max_model_len, config.eos, config.num_kvcache_blocks) == (256, EOS, -1)
    assert config.hf_config.model_type == "llama"
    assert ZeroConfig(llama, max_model_len=100).max_model_len == 100


def test_from_a_hub_name():
    config = ZeroConfig("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (config.max_model_len, config.eos) == (4096, 2)


def test_gpt2_names_its_position_limit_differently(tmp_path):
    save_model(tmp_path, "gpt2", n_positions=77)
    assert ZeroConfig(tmp_path).max_model_len == 77


def test_round_trip_through_an_engine(llama):
    config = ZeroConfig(
        llama, max_num_seqs=4, kvcache_block_size=32, num_kvcache_blocks=20
    )
    llm = LLM(**config.llm_kwargs())
    [output] = llm.generate({"prompt_token_ids": [5]}, greedy(3), use_tqdm=False)
    running = ZeroConfig.from_vllm_config(llm.llm_engine.vllm_config)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    llm.llm_engine.engine_core.shutdown()
    assert running.switches == scheduler.pacer.switches != config.switches
    assert len(output.outputs[0].token_ids) == 3
    assert running.llm_kwargs() == config.llm_kwargs()


@pytest.mark.parametrize(
    ("field", "value", "allowed"),
    [
        ("max_num_seqs", 0, "at least 1"),
        ("max_num_seqs", True, "an integer"),
        ("max_num_batched_tokens", 511, "at least 512"),
        ("max_model_len", "4096", "an integer"),
        ("gpu_memory_utilization", 1.5, "above 0 and at most 1"),
        ("gpu_memory_utilization", float("nan"), "above 0 and at most 1"),
        ("tensor_parallel_size", -2, "at least 1"),
        ("kvcache_block_size", 0, "at least 1"),
        ("num_kvcache_blocks", 0, "-1 or"),
        ("enforce_eager", "no", "True or False"),
        ("eos", -5, "at least -1"),
        ("model", "", "a model folder or hub name"),
    ],
)
def test_a_bad_value_is_named(llama, field, value, allowed):
    with pytest.raises(ValueError, match=f"{field}={value!r} .*{allowed}"):
        ZeroConfig(**{"model": llama, field: value})


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ValueError, match=f"model='{tmp_path}' is not valid"):
        ZeroConfig(str(tmp_path))
