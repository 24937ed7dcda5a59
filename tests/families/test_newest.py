"""The families that only CUDA runs, each also with its own drafter."""

from contextlib import contextmanager

import pytest
from vllm.distributed import destroy_model_parallel

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import as_flags, slow
from tests.families.newest import FLAGS, NEWEST, save_muse_drafter, sensitive_weights
from tests.families.scenes import (
    check_accepted_drafts,
    check_blocks_neighbours_and_prefixes,
    check_preemption,
)
from vllm_plugin_zero.cli.verdict import judge

pytestmark = pytest.mark.gpu
DRAFTERS = dict.fromkeys(NEWEST, "mtp") | {"Kimi Linear": None, "Muse Spark": "dspark"}
QUICK = [("Qwen4Exp", None)]
CASES = [
    (name, method) for name in NEWEST for method in dict.fromkeys([None, DRAFTERS[name]])
]


@contextmanager
def started(family, method, folder):
    model = NEWEST[family](folder / "target")
    options = FLAGS.get(family, {}) | {"language_model_only": True, "max_model_len": 2048}
    if method is not None:
        options["speculative_config"] = {"method": method, "num_speculative_tokens": 2}
    if method == "dspark":
        options["speculative_config"]["model"] = save_muse_drafter(folder / "draft")
    assert judge([model, *as_flags(options)]).outcome == "burst"
    options |= {"max_num_batched_tokens": 512, "kv_cache_memory_bytes": 1 << 26}
    destroy_model_parallel()  # The groups of a dense engine have none for experts.
    with sensitive_weights():
        engine = cuda_engine(
            model, load_format="dummy", block_size=None, **UNCOMPILED | options
        )
    with engine:
        yield engine


@pytest.mark.parametrize(
    ("family", "method"), [case if case in QUICK else slow(*case) for case in CASES]
)
def test_bursts_equal_stock_steps(tmp_path, family, method):
    with started(family, method, tmp_path) as engine:
        check_blocks_neighbours_and_prefixes(engine)
        check_preemption(engine)
        if method is not None:
            check_accepted_drafts(engine)
