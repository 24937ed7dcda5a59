"""Builds the executor for a runner's loaded model, or says why there can be none."""

import math
from functools import partial

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.lora_utils import create_lora_capture_hook
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_plugin_zero.config import engine_switches
from vllm_plugin_zero.engine.batch_sizes import recorded_sizes
from vllm_plugin_zero.engine.models import Attention, model_blocker
from vllm_plugin_zero.engine.own_drafts import MOST_BURST_TOKENS
from vllm_plugin_zero.executor import QueryManager, ZeroOverheadSpecContext
from vllm_plugin_zero.executor.buffers import Batch, ModelInputs, RequestTensors, Results
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.executor.executor import ZeroOverheadExecutor
from vllm_plugin_zero.executor.recordings import Recordings, Supersets
from vllm_plugin_zero.executor.stage import Workspace
from vllm_plugin_zero.stages.core.attention import decoding_builder, each_group
from vllm_plugin_zero.stages.core.parts import EngineParts, Lora
from vllm_plugin_zero.stages.pipeline import Pipeline, supersets
from vllm_plugin_zero.upstream.runner import BaseRunner
from vllm_plugin_zero.worker import ranks


def loaded_model_blocker(runner: BaseRunner) -> str | None:
    if type(runner.sampler) is not Sampler:
        return f"model with its own step logic ({type(runner.sampler).__name__})"
    state, attention = type(runner.model_state), loaded_attention(runner)
    return model_blocker(runner.vllm_config, runner.get_model(), state, attention)


def loaded_attention(runner: BaseRunner) -> list[Attention]:
    groups = [*runner.attn_groups, *getattr(runner.speculator, "attn_groups", ())]
    return [
        Attention(
            group.backend,
            group.kv_cache_spec,
            decoding_builder(group).supports_draft_decode_metadata_update,
        )
        for group in each_group(groups)
    ]


def make_executor(
    runner: BaseRunner, device: Device, own_sizes: dict[int, list[int]]
) -> tuple[Pipeline, ZeroOverheadExecutor]:
    """`own_sizes` are those of the rounds that draft by themselves."""
    config = runner.vllm_config
    switches = engine_switches(config)
    sizes = recorded_sizes(config, device.records_on_demand)
    engine = _engine_parts(runner, own_sizes)
    workspace = _workspace(runner, device, engine, sizes | own_sizes, switches.max_rounds)
    pipeline = Pipeline(engine, workspace)
    recorded = not config.model_config.enforce_eager
    recordings = Recordings(pipeline.round, option_sets(runner), recorded, ranks)
    parts = math.ceil(runner.max_num_reqs / min(map(max, sizes.values())))
    in_flight = parts * config.max_concurrent_batches
    return pipeline, ZeroOverheadExecutor(
        pipeline.round, recordings, in_flight, not switches.no_thread
    )


def option_sets(runner: BaseRunner) -> Supersets:
    return supersets(bool(runner.lora_config), bool(runner.draft_head))


def guided_burst_seconds(config: VllmConfig) -> float:
    """How long a worker lets a burst with a grammar run, whatever was planned."""
    # These bursts must not end early: ranks would stop at different rounds, and vLLM
    # caches a hybrid model's state under the position that was planned.
    if config.parallel_config.world_size > 1 or config.model_config.is_hybrid:
        return math.inf
    return engine_switches(config).burst_ms / 1e3 or math.inf


def _engine_parts(runner: BaseRunner, own_sizes: dict[int, list[int]]) -> EngineParts:
    verifier = runner.rejection_sampler
    return EngineParts(
        config=runner.vllm_config,
        vocab_size=runner.vocab_size,
        most_drafts=max(own_sizes, default=runner.num_speculative_steps),
        largest_drafting_batch=max(map(max, own_sizes.values()), default=0),
        model=runner.model,
        model_state=runner.model_state,
        takes_embeddings=runner.uses_inputs_embeds,
        returns_aux_hidden=runner.use_aux_hidden_state_outputs,
        masked_token_ids=runner.masked_token_ids,
        lora=_lora(runner) if runner.lora_config else None,
        routed_experts=runner.routed_experts if runner.aux_output_connector else None,
        input_buffers=runner.input_buffers,
        block_tables=runner.block_tables,
        attn_groups=runner.attn_groups,
        kv_cache_config=runner.kv_cache_config,
        sampler=runner.sampler,
        block_verification=verifier is not None and verifier.use_block_verification,
        draft_logits=runner.speculator.draft_logits if runner.speculator else None,
        speculator=runner.speculator,
        draft_context=runner.draft_context,
        draft_head=runner.draft_head,
        next_prefill_tokens=runner.req_states.next_prefill_tokens,
    )


def _lora(runner: BaseRunner) -> Lora:
    config = runner.lora_config
    return Lora(
        state=runner.lora_state,
        manager=runner.lora_manager,
        activate=runner.activate_adapters,
        dummies=partial(runner.maybe_setup_dummy_loras, config, remove_lora=False),
        activate_dummies=create_lora_capture_hook(config, runner),
    )


def _workspace(
    runner: BaseRunner,
    device: Device,
    engine: EngineParts,
    sizes: dict[int, list[int]],
    rounds: int,
) -> Workspace:
    states, rounds = runner.req_states, max(rounds, 2)  # The self-check runs two.
    batch_size = max(map(max, sizes.values()))
    tokens = max(own[-1] * (drafts + 1) for drafts, own in sizes.items())
    drafts, gain = states.draft_tokens, rounds * (engine.most_drafts + 1)
    if engine.own_drafts:
        drafts = drafts.new_full((runner.max_num_reqs, engine.most_drafts), -1)
        gain = min(gain, max(rounds, MOST_BURST_TOKENS))
    token_counts = runner.sampler.penalties_state.output_bin_counts
    return Workspace(
        device=device,
        queries=QueryManager(runner.max_num_reqs, runner.vocab_size, device),
        context=ZeroOverheadSpecContext(drafts),
        requests=RequestTensors(
            num_computed=states.num_computed_tokens.gpu,
            total_len=states.total_len.gpu,
            last_sampled=states.last_sampled_tokens,
            token_ids=states.all_token_ids.gpu,
            draft_tokens=drafts,
            token_counts=token_counts,
            max_model_len=states.all_token_ids.gpu.stride(0),
            num_drafts=drafts.shape[1],
            vocab_size=token_counts.stride(0),
        ),
        inputs=ModelInputs(
            *(getattr(runner.input_buffers, name) for name in ModelInputs._fields)
        ),
        batch=Batch.allocate(batch_size, tokens, device.torch_device),
        results=Results.allocate(batch_size, rounds, gain, device.torch_device),
    )
