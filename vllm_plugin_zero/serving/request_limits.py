"""What one request must not ask of vLLM's engine and worker.

vLLM finds these faults only once the request is inside the engine, where an error
ends every other request too. Limits that vLLM checks on arrival are not repeated.
"""

import reprlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from vllm import envs
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.utils import length_from_prompt_token_ids_or_embeds
from vllm.v1.engine import EngineCoreRequest

from vllm_plugin_zero.serving.stop_sequences import check_params

# A field's name, and the rest of a sentence that says what is wrong with it.
Fault = tuple[str, str]
Field = tuple[str, Any, Any]  # A field's name, type and default.

_INT32, _INT64, _FLOAT32 = np.iinfo(np.int32), np.iinfo(np.int64), np.finfo(np.float32)
_FLOAT32_TINY, _FLOAT32_MAX = float(_FLOAT32.tiny), float(_FLOAT32.max)
# The fields of an `EngineCoreRequest` that come from the caller unchecked.
_CALLERS_FIELDS: list[Field] = [
    ("prompt_token_ids", list[int] | None, None),
    ("cache_salt", str | None, None),
    ("priority", int, 0),
]


def validate(request: EngineCoreRequest, model: ModelConfig) -> None:
    """Raise vLLM's error for a bad request, naming the field and its limit."""
    # Types come first, since the later checks compare values.
    _refuse(_transport_faults(request, _CALLERS_FIELDS))
    _refuse(_transport_faults(request.params, _fields(request.params.__class__)))
    validate_values(request, model)


def validate_values(request: EngineCoreRequest, model: ModelConfig) -> None:
    """As `validate`, for a request whose types the engine has checked by decoding it."""
    _refuse(_value_faults(request, model))
    check_params(request.sampling_params, model.get_vocab_size())


def _refuse(faults: Iterator[Fault]) -> None:
    for field, problem in faults:
        raise VLLMValidationError(f"{field} {problem}", parameter=field)


def _value_faults(request: EngineCoreRequest, model: ModelConfig) -> Iterator[Fault]:
    if (embeds := request.prompt_embeds) is not None:
        # vLLM's own rule, which it applies only to embeddings that come over HTTP.
        text = model.hf_text_config
        width = getattr(text, "word_embed_proj_dim", model.get_hidden_size())
        if embeds.shape[1] != width:
            yield "prompt_embeds", f"must have {width} columns, not {embeds.shape[1]}"
    if (lora := request.lora_request) is not None and lora.lora_int_id > _INT32.max:
        yield "lora_int_id", f"must be at most {_INT32.max}, not {lora.lora_int_id}"
    if (params := request.sampling_params) is not None:
        length = length_from_prompt_token_ids_or_embeds(request.prompt_token_ids, embeds)
        yield from _size_faults(params)
        yield from _range_faults(params, length, model.get_vocab_size())
        # vLLM's own rule, which the Rust frontend lacks: a round's masks have a fixed
        # width. A request that vLLM aborts at once only frees a connector's blocks.
        if (
            model.return_sampling_mask
            and params.top_k < 1
            and not request.abort_immediately
        ):
            yield "top_k", "and temperature must be above 0 with --return-sampling-mask"
        for name in ("kv_transfer_params", "ec_transfer_params"):
            value = (params.extra_args or {}).get(name)
            if not isinstance(value, dict | None):
                yield name, f"must be a JSON object, not {reprlib.repr(value)}"


def _transport_faults(
    message: msgspec.Struct, fields: Iterable[Field]
) -> Iterator[Fault]:
    """A value that the engine cannot decode stops it from reading any more requests."""
    for name, kind, default in fields:
        if (value := getattr(message, name)) is default:
            continue
        try:
            msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)
        except TypeError:
            pass  # Such as an array, which vLLM's own encoder handles or refuses.
        except OverflowError:
            limits = "-2**63 to 2**64 - 1"
            yield name, f"takes integers from {limits}, not {reprlib.repr(value)}"
        except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
            yield name, f"cannot be {reprlib.repr(value)}: {error}"


def _size_faults(params: SamplingParams) -> Iterator[Fault]:
    """The sampler keeps these lists in rows of a fixed width."""
    # Imported late, because a CPU worker must prepare for vLLM's kernels first.
    from vllm.v1.worker.gpu.sample.logit_bias import (
        MAX_NUM_ALLOWED_TOKEN_IDS,
        MAX_NUM_LOGIT_BIAS_TOKENS,
        MAX_NUM_STOP_TOKEN_IDS,
    )

    suppressed = params.all_stop_token_ids if params.min_tokens else None
    with_eos = "ids, the model's end-of-sequence ids included"
    for field, values, limit, unit in (
        ("logit_bias", params.logit_bias, MAX_NUM_LOGIT_BIAS_TOKENS, "entries"),
        ("allowed_token_ids", params.allowed_token_ids, MAX_NUM_ALLOWED_TOKEN_IDS, "ids"),
        (
            "stop_token_ids",
            suppressed,
            MAX_NUM_STOP_TOKEN_IDS,
            f"{with_eos}, when min_tokens is set",
        ),
        # The engine checks this again as it decodes, after the model's ids were added.
        ("stop_token_ids", params.stop_token_ids, envs.VLLM_MAX_STOP_TOKEN_IDS, with_eos),
    ):
        if values and len(values) > limit:
            yield field, f"takes at most {limit} {unit}, but has {len(values)}"


def _range_faults(
    params: SamplingParams, prompt_len: int, vocab_size: int
) -> Iterator[Fault]:
    """The worker keeps these numbers in fixed types, or indexes the logits by them."""
    for field, low, high in (
        ("max_tokens", 1, _INT32.max - prompt_len),
        ("min_tokens", 0, _INT32.max - prompt_len),
        ("seed", _INT64.min, _INT64.max),
        ("logprobs", -1, vocab_size),
        ("prompt_logprobs", -1, vocab_size),
        # In float32, values beyond these turn into 0 or infinity.
        ("repetition_penalty", _FLOAT32_TINY, _FLOAT32_MAX),
    ):
        if (value := getattr(params, field)) is not None and not low <= value <= high:
            yield field, f"must be from {low} to {high}, not {value}"
    for bias in (params.logit_bias or {}).values():
        if not bias <= _FLOAT32_MAX:  # NaN too. Minus infinity just bans the token.
            yield "logit_bias", f"takes numbers of at most {_FLOAT32_MAX}, not {bias}"
    # vLLM compares them with the tokenizer's vocabulary, which may be the larger.
    if (token := max(chain(*params.bad_words_token_ids or ()), default=0)) >= vocab_size:
        yield "bad_words", f"holds token {token}; the model's last is {vocab_size - 1}"


@cache
def _fields(struct: type[msgspec.Struct]) -> list[Field]:
    return [(f.name, f.type, f.default) for f in msgspec.structs.fields(struct)]
