"""Each stand-in against the vLLM kernel that it replaces, in Triton's interpreter."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm.sampling_params import StructuredOutputsParams
from vllm.triton_utils import dispatcher
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from tests import models
from tests.e2e.test_speculation import speculation
from tests.engines import Engine, greedy, slow
from tests.heads import SET_UPS
from vllm_plugin_zero.cpu.kernels.sampling import truncate

pytestmark = pytest.mark.cpu
PROMPTS = [[7, 8, 9] * 9, [5], *models.random_prompts([20])]
OPTIONS = {
    "temperature": 0.7,
    "min_p": 0.05,
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.2,
    "presence_penalty": -0.4,
    "logit_bias": {7: 3.0},
    "logprobs": 2,
}


def pair(suffix):
    """vLLM's function and ours."""
    [found] = (
        both for name, both in dispatcher._registry.items() if name.endswith(suffix)
    )
    return found


def comparing(engine, compared):
    """Make every launch of a stand-in kernel run vLLM's too, and compare memory."""
    from vllm_plugin_zero.cpu.stand_ins.adapter import TritonLauncher

    launch_ours, tables = TritonLauncher.__getitem__, engine.runner.block_tables
    # Some kernels reach these through arrays of addresses.
    indirect = [*(table.gpu for table in tables.block_tables), *tables.input_block_tables]

    def both(launcher, grid):
        [(name, theirs)] = [
            (n, o) for n, (o, s) in dispatcher._registry.items() if s is launcher
        ]

        def launch(*args, **kwargs):
            named = dict(zip(theirs.arg_names, args, strict=False)) | kwargs
            named |= dict(enumerate(indirect))
            tensors = {k: v for k, v in named.items() if isinstance(v, torch.Tensor)}
            before = {key: tensor.clone() for key, tensor in tensors.items()}
            theirs[grid](*args, **kwargs)
            expected = {key: tensor.clone() for key, tensor in tensors.items()}
            for key, tensor in tensors.items():
                tensor.copy_(before[key])
            launch_ours(launcher, grid)(*args, **kwargs)
            for key, tensor in tensors.items():
                if key == "scratch_ptr":  # Only a row's best score counts.
                    tensor, expected[key] = tensor.amax(1), expected[key].amax(1)
                torch.testing.assert_close(tensor, expected[key], msg=f"{name} {key}")
            compared.add(name.rsplit(".", 1)[1])

        return launch

    return patch.object(TritonLauncher, "__getitem__", both)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        (
            "windows",
            {"_apply_write_kernel", "_temperature_kernel", "_post_update_kernel"},
        ),
        ("ngram", {"_ngram_finalize_kernel", "_gather_draft_sampled_kernel"}),
        ("suffix", {"_suffix_finalize_kernel", "_suffix_ingest_kernel"}),
        ("near-copy", {"_prepare_prefill_inputs_kernel", "_expand_idx_mapping_kernel"}),
        ("eagle", {"_prepare_decode_inputs_kernel", "_update_draft_inputs_kernel"}),
        ("dflash", {"_prepare_dflash_inputs_kernel"}),
        slow("dspark", {"_prepare_dflash_inputs_kernel"}),
        (
            "Qwen3.5+3-module-mtp",
            {
                "_cache_inputs_kernel",
                "_shift_input_ids_kernel",
                "_scatter_num_accepted_kernel",
            },
        ),
    ],
)
def test_kernels_in_a_running_engine(tmp_path, name, kernels):
    if name == "windows":
        windows = {
            "use_sliding_window": True,
            "sliding_window": 4,
            "max_window_layers": 1,
        }
        model, config = models.save_model(tmp_path, "qwen2", **windows), None
    else:
        model, config = SET_UPS.get(name, partial(speculation, name))(tmp_path)
        config["num_speculative_tokens"] = 3
        if name == "suffix":  # Small enough for the ring to wrap.
            config |= {
                "suffix_decoding_corpus_tokens": 64,
                "suffix_decoding_max_tree_depth": 6,
            }
    compared = set()
    options = {
        "speculative_config": config,
        "max_num_batched_tokens": 24,
        "max_num_seqs": 4,
        "reasoning_config": {"reasoning_start_str": "aa", "reasoning_end_str": "bab"},
    }
    with Engine(model, on=False, **options) as engine, comparing(engine, compared):
        # Near-greedy answers to one prompt share their starts and then part.
        for seed in range(4 if name == "suffix" else 1):
            params = [greedy(10, temperature=0.02 * i, seed=seed) for i in range(3)]
            engine.generate(PROMPTS, params)
        if name in ("windows", "ngram"):
            grammar = StructuredOutputsParams(regex="[a-c]{4}")
            params = [
                greedy(9, **OPTIONS),
                greedy(
                    9,
                    prompt_logprobs=1,
                    allowed_token_ids=[64, 65],
                    bad_words=["aab", "bb"],
                ),
                greedy(9, structured_outputs=grammar, min_tokens=7, ignore_eos=False),
            ]
            engine.generate(PROMPTS, params)
            params = greedy(12, thinking_token_budget=2, logprob_token_ids=[3, 4])
            engine.generate([[64, 64], [64, 64, 65, 64, 65]], params)
            kernels |= {
                "_thinking_budget_kernel",
                "_fill_logprob_token_ids_kernel",
                "_bias_kernel",
                "_bad_words_kernel",
                "_apply_grammar_bitmask_kernel",
            }
            kernels |= {"_penalties_kernel", "_min_p_kernel", "_ranks_kernel"}
    assert kernels <= compared


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["plain", "ngram", "suffix", "near-copy", "eagle3", "mtp"]
)
@pytest.mark.parametrize("on", [False, True], ids=["stock", "bursts"])
def test_ordinary_requests_never_reach_the_interpreter(llama, tmp_path, name, on):
    model, config = llama, None
    if name != "plain":
        model, config = speculation(name, tmp_path)
        config["num_speculative_tokens"] = 3
        if name == "near-copy":
            config["draft_sample_method"] = "probabilistic"
    params = [
        greedy(20),
        greedy(20, **OPTIONS),
        greedy(9, temperature=1, top_p=0.5),
    ]
    with (
        patch.object(InterpretedFunction, "run", autospec=True) as interpreted,
        Engine(model, on=on, speculative_config=config) as engine,
    ):
        engine.generate(PROMPTS, params)
        engine.generate(PROMPTS, params)
    assert not interpreted.called
    assert (engine.stats["bursts"] > 0) == on


@pytest.fixture
def batch(stock):
    """Random sampling state; `stock` has installed the stand-ins."""
    torch.manual_seed(0)
    return SimpleNamespace(
        rows=torch.randperm(12),
        temperature=torch.tensor([0, 0.5, 1, 1.5] * 3),
        seeds=torch.randint(-(2**62), 2**62, (12,)),
    )


@pytest.mark.parametrize("drafting", [False, True])
def test_the_sampler_draws_vllms_noise(batch, drafting):
    logits, positions = torch.randn(12, 1500), torch.randint(9999, (12,))
    batch.rows[0] = -1
    results = []
    for sample in pair(".gumbel_sample"):
        cache = torch.zeros(12, 3, 1500)
        options = (
            {"logits_cache": cache, "logits_cache_col": torch.tensor(2)}
            if drafting
            else {}
        )
        state = batch.rows, batch.temperature, batch.seeds, positions
        tokens = sample(
            logits, *state, apply_temperature=True, is_drafting=drafting, **options
        )
        results.append((tokens, cache[batch.temperature > 0]))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(results[0][0], logits.argmax(-1))


def test_the_verifier_decides_as_vllms_does(batch):
    logits = torch.randn(48, 200)
    candidates = torch.randint(200, (48,), dtype=torch.int32)
    logits[range(47), candidates[1:]] += 6  # So that about half are accepted.
    candidates[[7, 10, 11]] = -1
    layout = (
        candidates,
        torch.arange(0, 49, 4, dtype=torch.int32),
        torch.arange(48) + 100,
        batch.rows,
        batch.rows.repeat_interleave(4),
        torch.arange(48, dtype=torch.int32) % 4,
    )
    results = []
    for verify in pair(".rejection_sample"):
        tokens, counts = verify(logits, None, *layout, batch.temperature, batch.seeds, 3)
        results.append(
            [row[:count] for row, count in zip(tokens.tolist(), counts, strict=True)]
        )
    assert results[0] == results[1]
    assert {len(row) for row in results[0]} == {1, 2, 3, 4}


def test_top_k_and_top_p_keep_what_a_sort_keeps():
    torch.manual_seed(0)
    logits = torch.randn(6, 3001) * torch.tensor([[1], [3], [5]] * 2)
    logits[:, ::7] = -torch.inf
    k = torch.tensor([1, 5, 50, 2900, 3001, 3001], dtype=torch.int32)
    p = torch.tensor([1, 0.9, 1, 0.5, 0.95, 1e-9])
    for limits in ((k, p), (k, None), (None, p)):
        expected = apply_top_k_top_p_pytorch(logits.clone(), *limits)
        assert torch.equal(truncate(logits.clone(), *limits), expected)


def test_ties_are_cut_by_token_id():
    logits = torch.tensor([[0.0, 1, 1, -0.0, 1, 1]])
    assert (
        truncate(logits.clone(), torch.tensor([5]).int(), None).isinf().nonzero()[:, 1]
        == 3
    )
    kept = truncate(logits.clone(), None, torch.tensor([0.4])).isfinite()
    assert kept[0].tolist() == [False, True, True, False, False, False]


def test_an_uninitialised_token_count_is_not_read(stock):
    """From 0.36 on, the sampler leaves it to a kernel to write that it drew one token."""
    new_empty = torch.Tensor.new_empty

    def dirty(tensor, *args, **kwargs):
        return new_empty(tensor, *args, **kwargs).fill_(0)

    expected = stock.generate(PROMPTS, greedy(5))
    with patch.object(torch.Tensor, "new_empty", dirty):
        front = stock.llm.llm_engine
        front.add_request("0", {"prompt_token_ids": PROMPTS[0]}, greedy(5))
        outputs = [output for _ in range(9) for output in front.step()]
        front.abort_request(["0"])
    assert [list(o.outputs[0].token_ids) for o in outputs][-1:] == [expected[0].tokens]


def test_ids_beyond_the_drafts_vocabulary_can_be_drawn(batch):
    logits = torch.zeros(24, 200)
    logits[:, 199] = 30
    drafts = SimpleNamespace(values=torch.zeros(12, 1, 150), row_mapping=None)
    layout = (
        torch.full((24,), 5, dtype=torch.int32),
        torch.arange(0, 25, 2, dtype=torch.int32),
        torch.arange(24),
        batch.rows,
        batch.rows.repeat_interleave(2),
        torch.arange(24, dtype=torch.int32) % 2,
    )
    _, verify = pair(".rejection_sample")
    tokens, counts = verify(logits, drafts, *layout, batch.temperature, batch.seeds, 1)
    assert (tokens[:, 0].tolist(), counts.tolist()) == ([199] * 12, [1] * 12)
