"""vLLM's model runner and worker, with public hooks for the private ones that we need."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from vllm_plugin_zero.hijack import apply_hijack


class _BookkeepingDone(Exception):
    """Leaves `execute_model` before it prepares a forward pass."""


class BaseRunner(GPUModelRunner):
    _bookkeeping_only = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        timing, reason = self.step_timing, "time the device's wait for a forward pass"
        apply_hijack(timing, "record_batch", self._record, mode="wrap", reason=reason)

    def before_forward(self) -> None:
        """A stock step's inputs are written, and its forward pass is launched next."""

    def _record(self, original: Any, *args: Any) -> None:
        self.before_forward()
        original(*args)

    def apply_schedule(self, step: SchedulerOutput) -> None:
        """Do all that `execute_model` does before it looks at the step's batch."""
        self._bookkeeping_only = True
        try:
            with suppress(_BookkeepingDone):
                super().execute_model(step)
        finally:
            self._bookkeeping_only = False

    def before_stock_step(self, step: SchedulerOutput) -> None:
        """The step's requests and blocks are known, and no input is written yet."""

    def gather_batch_req_state(
        self, scheduler_output: SchedulerOutput, dummy_run: bool
    ) -> Any:
        if self._bookkeeping_only:
            raise _BookkeepingDone
        self.before_stock_step(scheduler_output)
        return super().gather_batch_req_state(scheduler_output, dummy_run)

    def protect_saved_blocks(self, step: SchedulerOutput) -> None:
        """Let a KV connector finish saving the blocks that this step reuses."""
        metadata = step.kv_connector_metadata
        # From 0.36 on, `execute_model` begins with this.
        if metadata is not None and not hasattr(self.kv_connector, "handle_preemptions"):
            self.kv_connector.kv_connector.handle_preemptions(metadata)

    def remove_request(self, request_id: str) -> bool:
        """Called for each request that leaves, whether finished or preempted."""
        return super()._remove_request(request_id)

    def _remove_request(self, req_id: str) -> bool:
        return self.remove_request(req_id)

    def recorded_modules(self) -> list[torch.nn.Module]:
        """Those of the model and its drafter whose tensors a graph may hold.

        An encoder without graphs is left out: some replace their buffers as they run.
        """
        modules: dict[torch.nn.Module, None] = {}
        for model in filter(None, (self.model, self.get_draft_model())):
            names = getattr(model, "_tower_model_names", ())
            towers = tuple(f"{name}." for name in names if not self._encoder_has_graphs())
            modules |= {
                module: None
                for name, module in model.named_modules()
                if not f"{name}.".startswith(towers)
            }
        return [*modules]

    def release_graphs(self) -> None:
        """From now on, vLLM's own steps launch each kernel."""
        torch.accelerator.synchronize()
        for owner in filter(None, (self, self.speculator)):
            for manager in vars(owner).values():
                if isinstance(manager, CudaGraphManager):
                    manager.release_graphs()
        if self._encoder_has_graphs():
            self.model_state.encoder_runner.cudagraph_manager = None

    def _encoder_has_graphs(self) -> bool:
        state = self.model_state
        return state.supports_mm_inputs and state.encoder_runner.has_cudagraph()

    def routed_experts(self, tokens: int) -> torch.Tensor:
        """[tokens, layers, experts for each token], of the latest forward pass."""
        return self.aux_output_connector._capturer.snapshot_routing_data(tokens)

    def await_routed_experts(self, step: SchedulerOutput) -> Any:
        """Register a step of decodes with vLLM's store, but give it no rows yet."""
        cached, names = step.scheduled_cached_reqs, [*step.num_scheduled_tokens]
        computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
        batch = SimpleNamespace(
            req_ids=names,
            query_start_loc_np=np.zeros(len(names) + 1, np.int32),
            num_computed_tokens_np=np.array([computed[name] for name in names]),
        )
        return self.aux_output_connector.prepare_output(batch)

    def activate_adapters(
        self, ids_by_token: tuple[int, ...], adapters: set[LoRARequest]
    ) -> None:
        """For a batch in which every token yields logits."""
        self._set_active_loras(ids_by_token, ids_by_token, adapters)


class BaseWorker(Worker):
    def make_model_runner(self) -> GPUModelRunner:
        """Called by vLLM's `init_device`."""
        raise NotImplementedError

    def _make_model_runner(self) -> GPUModelRunner:
        return self.make_model_runner()

    def use_sleep_backend(self, backend: SleepModeBackend) -> None:
        self._sleep_mode_backend = backend

    def sleep_parameters(self) -> list[torch.nn.Parameter]:
        """Of the model and of its drafter."""
        return [*self._get_sleep_parameters(self.get_model()).values()]

    def discardable_storage(self) -> set[int]:
        """The addresses of the weights that sleep level 2 may free."""
        return self._discardable_parameters(self.get_model())
