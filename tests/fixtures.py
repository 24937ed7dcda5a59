"""The hooks and fixtures of a process that runs tests."""

import ctypes
import gc
import operator
from gc import freeze
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings
from vllm.platforms import current_platform

from tests import mock_gpu, models
from tests.engines import Engine
from tests.mock_gpu.detours import detours
from vllm_plugin_zero.log import logger

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    if mock_gpu.is_active():
        mock_gpu.install()


def pytest_collection_modifyitems(items):
    cuda = current_platform.is_cuda()
    present = {"cpu": not cuda, "gpu": cuda, "mock_gpu": mock_gpu.is_active()}
    for item in items:
        for name in present:
            if item.get_closest_marker(name) and not present[name]:
                item.add_marker(pytest.mark.skip(f"needs the {name} platform"))


@pytest.fixture(autouse=True)
def no_misuse_of_the_mock_gpu():
    """The engine survives some errors, such as that of a kernel without a twin."""
    yield
    if mock_gpu.is_active():
        from tests.mock_gpu.native import take_violations

        assert take_violations() == []


@pytest.fixture(scope="session", autouse=True)
def no_write_past_a_requests_tokens():
    """On a GPU such a write lands in another request's prompt. Our stand-in skips it."""
    if current_platform.is_cuda():
        yield
        return
    from vllm_plugin_zero.cpu.worker import ZeroModelRunner

    original = ZeroModelRunner.postprocess_sampled

    def checked(runner, rows, *args, **kwargs):
        original(runner, rows, *args, **kwargs)
        states = runner.req_states
        lengths = states.total_len.gpu[rows[rows >= 0]]
        assert (lengths <= states.all_token_ids.gpu.shape[1]).all()

    with patch.object(ZeroModelRunner, "postprocess_sampled", checked):
        yield


@pytest.fixture(scope="session", autouse=True)
def ways_round_what_the_mock_gpu_lacks():
    with detours():
        yield


@pytest.fixture(scope="session", autouse=True)
def shared_process_groups():
    """vLLM's groups are global, so an engine that ends must leave them to the rest."""
    with patch("vllm.v1.engine.core.cleanup_dist_env_and_memory"):
        yield


@pytest.fixture(scope="session", autouse=True)
def separate_cublas_workspaces():
    """An engine that ends must not free the workspace that another's graphs use.

    vLLM frees all of them at shutdown. torch frees a stream's with any graph that was
    captured on it, and hands out the same 32 streams in turn.
    """
    if not current_platform.is_cuda():
        yield
        return
    from vllm.v1.worker.gpu import cudagraph_utils

    capture = cudagraph_utils.graph_capture

    def on_a_new_stream(device, stream):
        handle = ctypes.c_void_p()
        torch.cuda.cudart().cudaStreamCreate(ctypes.addressof(handle))
        return capture(device, stream or torch.cuda.ExternalStream(handle.value))

    with (
        patch("torch._C._cuda_clearCublasWorkspaces"),
        patch.object(cudagraph_utils, "graph_capture", on_a_new_stream),
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def live_environment():
    """vLLM would keep the first engine's variables for all later ones."""
    with patch("vllm.v1.engine.core.enable_envs_cache"):
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_collections(no_write_past_a_requests_tokens):
    """vLLM collects garbage eight times for an engine. Spare it the imported modules."""
    gc.freeze()
    with patch("gc.freeze"), patch("gc.unfreeze"):
        yield


@pytest.fixture(scope="module", autouse=True)
def freeze_after_each_file():
    """And spare it the models and kernels that were loaded since."""
    yield
    gc.collect()
    freeze()


@pytest.fixture(autouse=True)
def freeze_after_each_engine():
    """The same within a file, unless that would keep a fixture's engine for good."""
    full_collections = gc.get_stats()[2]["collections"]
    yield
    if gc.get_stats()[2]["collections"] > full_collections:
        gc.collect()
        if Engine not in map(type, gc.get_objects()):  # It lists nothing that is frozen.
            freeze()


@pytest.fixture(scope="session", autouse=True)
def inspect_models_here():
    """vLLM would import itself again in a new process for each new architecture."""
    with patch("vllm.model_executor.models.registry._run_in_subprocess", operator.call):
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="session")
def stock(llama):
    """The oracle: the same model with the switch off."""
    with Engine(llama, on=False) as engine:
        yield engine


@pytest.fixture(scope="session", params=["async", "sync"])
def zero(request, llama):
    with Engine(llama, async_scheduling=request.param == "async") as engine:
        yield engine


@pytest.fixture
def zero_log(caplog):
    """`caplog`, hearing the plugin although vLLM's logger does not propagate."""
    logger.addHandler(caplog.handler)
    logger.propagate = False
    with caplog.at_level("INFO", logger.name):
        yield caplog
    logger.propagate = True
    logger.removeHandler(caplog.handler)
