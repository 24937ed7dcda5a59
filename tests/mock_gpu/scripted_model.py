"""The answers of a timed device, whose kernels compute nothing.

Every token is `TOKEN`, in logprobs too. A request with stop ids emits its first stop id
as its n-th token, where n is the first id of its prompt. Drafts are accepted in one of
`CYCLES`. A structured request repeats its prompt, which must obey its grammar.
"""

from functools import cache, partialmethod
from importlib import import_module
from itertools import islice

import numpy as np
import torch
from vllm.lora.ops.triton_ops import LoRAKernelMeta
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from tests.mock_gpu import charges
from tests.mock_gpu.charges import Meter
from tests.mock_gpu.native import state
from vllm_plugin_zero.executor import buffers
from vllm_plugin_zero.executor.executor import ZeroOverheadExecutor
from vllm_plugin_zero.stages.drafters.draft_head import DraftHead
from vllm_plugin_zero.stages.grammar.stage import RECENT, Grammar
from vllm_plugin_zero.stages.options.logprobs import Logprobs
from vllm_plugin_zero.worker import start_up

TOKEN = 5


def by_token(passes):
    """From each pass's match and right drafts to those before each of its tokens."""
    return np.array([(m + j, n - j) for m, n in passes for j in range(n + 1)]).T


# A pass yields 1.25, 1.37 and 1.40 tokens with 1, 3 and 7 default drafts. On the recorded
# chats of benchmarks/passes.py it yields 1.24, 1.35 and 1.40, after matches like these.
_CHAT = [(0, 0)] * 22 + [(1, 0)] * 16 + [(2, 0), (2, 0), (3, 0), (0, 1), (2, 1)]
_CHAT += [(1, 1)] * 3 + [(1, 2), (1, 3), (2, 3), (4, 7)]
CHAT = by_token(np.random.default_rng(0).permutation(_CHAT))
CYCLES = {
    "model": np.array([[3, 3, 3, 3], [3, 1, 0, 2]]),  # By round, and not by token.
    "chat": CHAT,
    "none": CHAT * [[1], [0]],
}

# By request slot: tokens until its end, its last token, and its place in the cycle.
left, last, places = np.zeros((3, len(Meter.lengths)), int)
# By the slot of a structured request: the tokens that it has yet to repeat.
scripts = {}


@cache
def walks(name):
    """[drafts, first place, round]: the match, the accepted drafts and the next place."""
    cycle, steps = CYCLES[name], []
    drafts, at = np.mgrid[:8, : cycle.shape[1]]
    for _ in range(64):
        matches, right = cycle[:, at]
        accepted = np.minimum(right, drafts)
        at = (at + 1 + accepted * (name != "model")) % cycle.shape[1]
        steps.append((matches, accepted, at))
    return np.stack(steps, -1)


def advance(slots, rounds, drafts):
    """Matches and accepted drafts by round, token counts, live rounds and last tokens."""
    matches, accepted, at = walks(Controls.drafts)[:, drafts, places[slots], :rounds]
    gained = (accepted + 1).cumsum(1)
    live = gained - accepted - 1 < left[slots, None]
    counts = np.minimum(gained[:, -1], left[slots])
    left[slots] -= counts
    places[slots] = at[:, -1]
    return (matches, accepted), counts, live, np.where(left[slots], TOKEN, last[slots])


def recite(slots, counts):
    """By place in the batch, the next tokens of the structured requests."""
    if not scripts:
        return {}
    own = ((i, scripts.get(slot)) for i, slot in enumerate(slots))
    return {i: [*islice(script, counts[i])] for i, script in own if script}


def write_tokens(tokens, counts, final, recited):
    tokens[:] = TOKEN
    tokens[np.arange(len(counts)), np.maximum(counts - 1, 0)] = final
    for place, own in recited.items():
        tokens[place, : len(own)] = own


def load_model(runner, original, *args, **kwargs):
    if runner.model_config.is_hybrid:
        # The mock cannot load FlashInfer's norm.
        import_module("vllm.models.qwen3_5.nvidia.model").has_flashinfer = bool
        # This warm-up allocates by a kernel's result, which is garbage here.
        delta = import_module("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn")
        delta.QwenGatedDeltaNetAttention._warmup_prefill_kernels = lambda *args: None
    return original(runner, *args, **kwargs)


def add_requests(runner, original, step):
    original(runner, step)
    for request in step.scheduled_new_reqs:
        slot, params = (
            runner.req_states.req_id_to_index[request.req_id],
            request.sampling_params,
        )
        left[slot], last[slot] = params.max_tokens, TOKEN
        places[slot] = (
            request.prompt_token_ids[-1] % CHAT.shape[1] * (Controls.drafts != "model")
        )
        Meter.truncates[slot] = params.top_p < 1
        Meter.lengths[slot] = request.num_computed_tokens
        scripts.pop(slot, None)
        if params.structured_outputs:
            scripts[slot] = iter(list(request.prompt_token_ids))
        if params.stop_token_ids:
            left[slot], last[slot] = request.prompt_token_ids[0], params.stop_token_ids[0]


def sample_tokens(runner, original, grammar):
    batch = runner.execute_model_state.input_batch
    proposals = runner.execute_model_state.num_spec_tokens_to_schedule
    output = original(runner, grammar)
    charges.charge_drafter(batch, proposals)
    prefilled = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
    samples = prefilled >= batch.prefill_len_np
    drafts = np.diff(batch.cu_num_logits_np)[: batch.num_reqs] - 1
    _, counts, _, final = advance(batch.idx_mapping_np[samples], 1, drafts[samples])
    tokens = output.sampled_token_ids[samples]
    write_tokens(tokens, counts, final, recite(batch.idx_mapping_np[samples], counts))
    output.sampled_token_ids[samples] = tokens
    if output.logprobs_tensors is not None:
        output.logprobs_tensors.logprob_token_ids.numpy()[:] = TOKEN
    output.num_sampled_tokens_np[:] = 0
    output.num_sampled_tokens_np[samples] = np.maximum(counts, 1)
    if output.num_drafted_tokens_per_req_np is not None:
        output.num_drafted_tokens_per_req_np[:] = drafts
        output.num_verified_tokens_per_req_np[:] = drafts
    Meter.lengths[batch.idx_mapping_np] += batch.num_scheduled_tokens
    Meter.lengths[batch.idx_mapping_np[samples]] += counts - 1 - drafts[samples]
    return output


def launch(executor, original, request_ids, rounds, drafts, choice):
    queries = [executor.queries[name] for name in request_ids]
    slots = np.array([query.row for query in queries])
    _, counts, live, _ = outcome = advance(slots, rounds, drafts)
    scripted = drafts, *outcome, recite(slots, counts)
    if Meter.target:
        context = live.sum(1) @ (Meter.lengths[slots] + counts / 2)
        options = frozenset().union(*(query.options for query in queries))
        shape = executor.recordings.find(len(slots), drafts, options)
        truncates = "truncation" in options
        Meter.rounds = charges.price_burst(context, live.sum(), rounds, shape, truncates)
    Meter.lengths[slots] += counts
    burst = original(executor, request_ids, rounds, drafts, choice)
    burst.scripted = scripted  # Bursts may be unpacked in any order.
    return burst


def collect(executor, original, wait, run, *args):
    timing = wait()  # For the copy, which would overwrite what follows.
    drafts, (matches, accepted), counts, live, final, recited = run.slot.burst.scripted
    results = run.slot.results.numpy()[: len(counts)]
    log_column = executor.round.workspace.results.log_column
    results[:] = 0
    if Logprobs.name in run.outputs:
        run.outputs[Logprobs.name].numpy()[:] = TOKEN
    results[:, buffers.COUNT], results[:, buffers.ROUNDS] = counts, live.sum(1)
    write_tokens(results[:, buffers.HEADER : log_column], counts, final, recited)
    log = results[:, log_column:].reshape(len(counts), -1, buffers.LOG_WIDTH)
    log[:, : live.shape[1]] = drafts * live[..., None]
    log[:, : live.shape[1], buffers.ACCEPTED] = accepted * live
    log[:, : live.shape[1], buffers.MATCHED] = matches * live
    return original(executor, lambda: timing, run, *args)


def before_scoring(stage, original):
    original(stage)
    for report, (_, matcher) in zip(
        stage._progress.host.numpy(), stage._guided, strict=True
    ):
        request = matcher.request
        last = min(request.num_output_tokens, request.num_prompt_tokens - 1)
        # The drafts that follow repeat that token.
        report[0], report[RECENT:] = (
            request.num_tokens + 1,
            request.prompt_token_ids[last],
        )


def prepare_adapters(meta, adapter_of_token):
    """vLLM's own allocates by what it reads from the device, which is garbage here."""
    adapter_of_token.sort(stable=True)
    torch.cuda.current_stream().synchronize()
    meta.num_active_loras_cpu.copy_(meta.default_num_active_loras_cpu)


class Controls:
    """A worker extension, for `collective_rpc`."""

    drafts = "model"  # A key of `CYCLES`.

    def start_charging(self, *args):
        Meter.start(self.model_runner, *args)

    def accept_drafts(self, cycle):
        Controls.drafts = cycle

    def busy_seconds(self):
        return state.busy_seconds


def install():
    charges.install()
    for owner, name, wrapper in (
        (GPUModelRunner, "load_model", load_model),
        (GPUModelRunner, "add_requests", add_requests),
        (GPUModelRunner, "sample_tokens", sample_tokens),
        (ZeroOverheadExecutor, "launch", launch),
        (ZeroOverheadExecutor, "_collect", collect),
        (Grammar, "before_scoring", before_scoring),
    ):
        setattr(owner, name, partialmethod(wrapper, getattr(owner, name)))
    LoRAKernelMeta.prepare_tensors = prepare_adapters
    # There are no logits to compare.
    start_up.self_check = start_up.check_own_drafts = lambda *args: None
    # Nor are there weights, which would seem to change.
    DraftHead._try_product = DraftHead._repack = lambda head: None
