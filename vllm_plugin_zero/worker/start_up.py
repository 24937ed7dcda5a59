"""A runner's start-up: it records the rounds and checks them, or says why it cannot."""

from contextlib import suppress
from importlib.metadata import version
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import is_global_first_rank

from vllm_plugin_zero.config import engine_switches
from vllm_plugin_zero.engine.batch_sizes import recorded_sizes
from vllm_plugin_zero.engine.eligibility import config_blocker
from vllm_plugin_zero.engine.own_drafts import (
    describe_own_drafts,
    own_draft_sizes,
    own_drafts_blocker,
)
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.executor.executor import ZeroOverheadExecutor
from vllm_plugin_zero.hijack import install
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.stages.core.base import Trial
from vllm_plugin_zero.stages.drafters.draft_head import DraftHead
from vllm_plugin_zero.stages.pipeline import Pipeline
from vllm_plugin_zero.upstream.runner import BaseRunner
from vllm_plugin_zero.worker import ranks
from vllm_plugin_zero.worker.assembly import (
    guided_burst_seconds,
    loaded_attention,
    loaded_model_blocker,
    make_executor,
)
from vllm_plugin_zero.worker.processors import CustomProcessors
from vllm_plugin_zero.worker.self_check.check import Sizes, check_own_drafts, self_check
from vllm_plugin_zero.worker.weights import WeightWatch


class RecordingRunner(BaseRunner):
    # Set only while there is an executor.
    pipeline: Pipeline
    custom_processors: CustomProcessors
    is_serving = False

    def __init__(self, vllm_config: VllmConfig, zero_device: Device) -> None:
        super().__init__(vllm_config, zero_device.torch_device)
        install("upstream.patches.placeholder_drafts")
        self.zero_device = zero_device
        self.switches = engine_switches(vllm_config)
        self.executor: ZeroOverheadExecutor | None = None
        self.blocker: str | None = None  # Why there is no executor, if one was wanted.
        # Why rounds make no drafts of their own. None once they are known to.
        self.drafts_blocker: str | None = "no rounds"
        self.draft_head: DraftHead | None = None
        self.weight_watch: WeightWatch | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        wanted = self.switches.overhead and not self.switches.stock_drafts
        if not wanted or not self.speculator or config_blocker(self.vllm_config):
            return
        try:
            ranks.attempt(self._pack_draft_head)
        except Exception as error:
            self._fall_back("the 4-bit draft head failed", error)
            self.draft_head = None
        # vLLM sizes the KV cache by what this leaves.
        self.model_memory_usage += self.draft_head.nbytes if self.draft_head else 0

    @torch.inference_mode()
    def _pack_draft_head(self) -> None:
        self.draft_head = DraftHead.for_runner(self, self.zero_device)

    @torch.inference_mode()
    def start_executor(self, device_blocker: str | None = None) -> None:
        """Record the rounds and check them, or find out why not. Needs the KV cache."""
        if not self.switches.overhead or self.executor or self.blocker:
            return
        self.blocker = (
            config_blocker(self.vllm_config)
            or device_blocker
            or loaded_model_blocker(self)
        )
        if self.blocker is not None:
            self.draft_head = None
            return
        config, failure = self.vllm_config, "recording failed"
        self.drafts_blocker = own_drafts_blocker(config, loaded_attention(self))
        own_sizes = {} if self.drafts_blocker else own_draft_sizes(config)
        sizes = recorded_sizes(config, self.zero_device.records_on_demand)
        try:
            ranks.attempt(self._make_executor, own_sizes)
            assert self.executor is not None
            with self.pipeline.start_up(), self.custom_processors.set_aside():
                ranks.attempt(self.executor.recordings.add, sizes)
                self.weight_watch = WeightWatch(self.recorded_modules)
                failure = "self-check failed"
                trials = self.pipeline.trials()
                ranks.attempt(self_check, self, trials)
                if own_sizes:
                    self._add_own_drafts(own_sizes, trials)
            self.executor.drain()
            self.executor.guided_seconds = guided_burst_seconds(self.vllm_config)
        except Exception as error:
            self._fall_back(failure, error)
            self.blocker = failure
            self._stop_executor()

    def _add_own_drafts(self, sizes: Sizes, trials: dict[str, Trial]) -> None:
        """If these rounds fail, those without drafts still run."""
        assert self.executor is not None
        failure = "recording them failed"
        try:
            ranks.attempt(self.executor.recordings.add, sizes)
            failure = "their self-check failed"
            ranks.attempt(check_own_drafts, self, sizes, trials)
        except Exception as error:
            self._fall_back(f"no drafts, as {failure}", error)
            self.drafts_blocker = failure

    def _make_executor(self, own_sizes: dict[int, list[int]]) -> None:
        self.pipeline, self.executor = make_executor(self, self.zero_device, own_sizes)
        self.custom_processors = CustomProcessors(self.sampler)

    def _fall_back(self, failure: str, error: Exception) -> None:
        """Warn of a failure, or stop all ranks if one of them cannot go on."""
        for damage in ranks.gather(self.zero_device.damage()):
            if damage is not None:
                raise RuntimeError(
                    f"vllm-plugin-zero: {failure}, and stock steps cannot run either, "
                    f"since {damage}. Start with VLLM_ZERO_OVERHEAD=0. The cause: {error}"
                ) from error
        logger.warning("vllm-plugin-zero: %s: %s", failure, error, exc_info=True)

    def _stop_executor(self) -> None:
        if self.executor is not None:
            self.executor.shutdown()
        if self.weight_watch is not None:
            self.weight_watch.close()
        self.executor = self.draft_head = self.weight_watch = None
        with suppress(AttributeError):
            del self.pipeline  # Frees its buffers.

    def finish_start_up(self) -> None:
        self.is_serving = True
        if is_global_first_rank():
            log = logger.warning if self.blocker else logger.info
            name = f"vllm-plugin-zero {version('vllm-plugin-zero')}"
            log("%s on %s: %s", name, self.device.type, self._describe())

    def way_round(self) -> str:
        """What the start-up line adds to the reason for stock steps."""
        return ""

    def _describe(self) -> str:
        if self.executor is None:
            reason = self.blocker or "VLLM_ZERO_OVERHEAD is off"
            return f"stock steps only ({reason}){self.way_round()}"
        switches = self.switches
        budget = f" within {switches.burst_ms:g} ms" if switches.burst_ms else ""
        kind = "unrecorded" if self.model_config.enforce_eager else "recorded"
        if self.speculative_config is not None:
            budget += f", drafting by {self.speculative_config.method}"
        else:
            budget += f", {describe_own_drafts(self.vllm_config, self.drafts_blocker)}"
        if self.draft_head is not None:
            budget += f" with a 4-bit head of {self.draft_head.nbytes / 2**20:.0f} MiB"
        thread = "off" if switches.no_thread else "on"
        return (
            f"bursts of up to {switches.max_rounds} {kind} rounds{budget}, "
            f"helper thread {thread}"
        )

    def shutdown(self) -> None:
        self._stop_executor()
        super().shutdown()
