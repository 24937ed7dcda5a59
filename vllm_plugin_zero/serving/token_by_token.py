"""Has tool-call and reasoning parsers see one token at a time, with that token's text.

Many of vLLM's parsers lose text or arguments if a chunk holds several tokens, as after a
burst or for a slow reader. Others go wrong if text is held back for a stop string while
its tokens are not. This can go once vLLM's parsers take any chunks.
"""

from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from vllm.engine.protocol import EngineClient
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from vllm_plugin_zero.hijack import Original, patches

Outputs = AsyncGenerator[RequestOutput, None]


# The handlers of Anthropic's and Cohere's messages derive from that of chat.
@patches(OpenAIServingChat, "__init__")
@patches(OpenAIServingResponses, "__init__")
def _init(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.parser_cls if isinstance(self, OpenAIServingChat) else self.parser:
        self.engine_client = _SplittingClient(self.engine_client)


class _SplittingClient:
    """The engine, as a handler with a parser sees it."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, *args: Any, **kwargs: Any
    ) -> Outputs:
        outputs = self._client.generate(prompt, sampling_params, *args, **kwargs)
        if sampling_params.output_kind != RequestOutputKind.DELTA:
            return outputs
        return split(outputs, sampling_params, self._client.renderer.tokenizer)


async def split(
    outputs: Outputs, params: SamplingParams, tokenizer: TokenizerLike
) -> Outputs:
    """The same stream of deltas, with one token in each output."""
    choices: dict[int, _Choice] = {}
    async with aclosing(outputs):  # Closing `outputs` aborts the request.
        async for output in outputs:
            pieces: list[CompletionOutput] = []
            for delta in output.outputs:
                if delta.index not in choices:
                    choices[delta.index] = _Choice(output, params, tokenizer)
                pieces += choices[delta.index].split(delta)
            for piece in pieces:
                single = copy(output)
                single.outputs = [piece]
                single.finished = output.finished and piece is pieces[-1]
                yield single


class _Choice:
    """Holds each token of one choice back until vLLM has released all of its text."""

    def __init__(
        self, first: RequestOutput, params: SamplingParams, tokenizer: TokenizerLike
    ) -> None:
        # A second detokeniser tells only how long each token's text is. The text itself
        # is cut from vLLM's, which leaves out stop strings and stop tokens.
        request = SimpleNamespace(
            request_id=first.request_id,
            prompt_token_ids=first.prompt_token_ids,
            prompt_embeds=None,
            sampling_params=params,
        )
        self._detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)
        self._held: deque[CompletionOutput] = deque()
        self._text = ""

    def split(self, delta: CompletionOutput) -> list[CompletionOutput]:
        for place, token in enumerate(delta.token_ids):
            self._detokenizer.update([token], stop_terminated=False)
            text = self._detokenizer.get_next_output_text(finished=True, delta=True)
            logprobs = delta.logprobs and delta.logprobs[place : place + 1]
            self._held.append(
                CompletionOutput(delta.index, text, [token], None, logprobs)
            )
        self._text += delta.text
        pieces = []
        while self._held and (
            delta.finished() or len(self._held[0].text) <= len(self._text)
        ):
            piece = self._held.popleft()
            length = len(piece.text)
            piece.text, self._text = self._text[:length], self._text[length:]
            pieces.append(piece)
        if delta.finished():
            # The last token also carries why the choice ended. An abort may bring none.
            last = pieces.pop() if pieces else replace(delta, text="")
            own = {"token_ids": last.token_ids, "logprobs": last.logprobs}
            pieces.append(replace(delta, text=last.text + self._text, **own))
        return pieces
