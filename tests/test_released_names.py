"""A program written against the names in the first release's docs/reference.md."""

from types import SimpleNamespace

import torch

from vllm_plugin_zero.config import Switches, ZeroConfig
from vllm_plugin_zero.executor import (
    QueryInfo,
    QueryManager,
    SpecStepKind,
    ZeroOverheadSpecContext,
    is_zero_no_thread,
    zero_overhead_stream,
)
from vllm_plugin_zero.hijack import (
    Hijack,
    HijackError,
    apply_hijack,
    list_hijacks,
    undo_hijack,
)


def test_configuration(llama):
    config = ZeroConfig(llama, max_num_seqs=8)
    assert config.llm_kwargs()["max_num_seqs"] == 8
    assert config.switches == Switches.from_env()
    assert is_zero_no_thread() is config.switches.no_thread


def test_hijacks():
    target = SimpleNamespace(value=1)
    hijack = apply_hijack(target, "value", 2, reason="a test")
    assert isinstance(hijack, Hijack) and hijack in list_hijacks() and target.value == 2
    undo_hijack(target, "value")
    assert target.value == 1 and issubclass(HijackError, RuntimeError)


def test_the_state_machine():
    context = ZeroOverheadSpecContext(torch.zeros(2, 2, dtype=torch.int64))
    context.follow_prefill()
    assert (context.step_kind, context.num_proposals) == (SpecStepKind.OTHER_PROPOSAL, 2)
    context.advance(SpecStepKind.SCORE_DECODE)
    context.reset()
    assert context.step_kind == SpecStepKind.KIND_DEFAULT


def test_queries():
    device = SimpleNamespace(torch_device="cpu", host_buffer=torch.empty_like)
    queries = QueryManager(rows=4, vocab_size=50, device=device)
    options = {"stop_ids": [7], "temperature": 0.5, "top_k": 4, "seed": 6}
    queries.admit([QueryInfo("a", 2, 3, 9, **options)])
    queries.upload()
    assert isinstance(queries["a"], QueryInfo)
    assert queries.top_k.tolist() == [50, 50, 4, 50]
    assert (queries.temperature[2], queries.seeds[2], queries.stops[2, 0, 0]) == (
        0.5,
        6,
        7,
    )
    queries.free("a")
    assert len(queries) == 0


def test_the_cpus_stream():
    stream = zero_overhead_stream("cpu")
    assert stream.submit(lambda: 7).result() == 7
    stream.synchronize()
