"""The stages' record of the runner is made once, so vLLM must not rebind its parts."""

import ast
import inspect
from collections import defaultdict
from pathlib import Path

import vllm

from vllm_plugin_zero.worker import assembly

# These run before the rounds are recorded, or after the last round.
OUTSIDE_SERVING = {
    *("__init__", "load_model", "load_lora_model", "profile_run"),
    *("_init_runtime_state", "initialize_kv_cache", "shutdown"),
}
RUNNER_FILES = "gpu/model_runner.py", "lora_model_runner_mixin.py"


def attributes(tree, owners, context):
    return {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, context)
        and ast.unparse(node.value).rpartition(".")[2] in owners
    }


def binders():
    """For each attribute of vLLM's runner, the functions that assign to it."""
    found, folder = defaultdict(set), Path(vllm.__file__).parent / "v1" / "worker"
    others = "gpu_worker.py", "extensible_kv_cache.py", "gpu/warmup.py"
    for name in (*RUNNER_FILES, *others):
        owners = ["self"] if name in RUNNER_FILES else ["runner", "model_runner"]
        for node in ast.walk(ast.parse((folder / name).read_text())):
            if isinstance(node, ast.FunctionDef):
                for attribute in attributes(node, owners, ast.Store):
                    found[attribute].add(node.name)
    return found


def test_vllm_rebinds_nothing_that_the_stages_hold():
    makers = assembly._engine_parts, assembly._lora
    tree = ast.parse("".join(map(inspect.getsource, makers)))
    held = attributes(tree, ["runner"], ast.Load)
    rebound = {name for name, places in binders().items() if places - OUTSIDE_SERVING}
    assert {"model", "block_tables"} <= held and {"max_model_len", "kv_caches"} <= rebound
    assert held & rebound == set()
