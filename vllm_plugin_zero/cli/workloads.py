"""Turns chats into the batches of token ids that `vllm-zero bench` times."""

from collections.abc import Mapping, Sequence
from itertools import chain, cycle, islice
from typing import Any

from vllm_plugin_zero.cli.engine_process import Workload
from vllm_plugin_zero.cli.prompts import Chat

Prompts = list[list[int]]


class NoTokenizer(ValueError):
    pass


class Encoder:
    """Renders chats as vLLM's server does."""

    def __init__(self, config: Any) -> None:
        from vllm.renderers import renderer_from_config

        try:
            self._renderer = renderer_from_config(config)
            self._tokenizer = self._renderer.get_tokenizer()
        except Exception as error:  # Each kind of tokenizer raises its own.
            raise NoTokenizer(str(error).partition("\n")[0]) from None
        # Without its files, transformers may build a tokenizer that knows no words.
        if not self._tokenizer.encode("Hello", add_special_tokens=False):
            raise NoTokenizer("its vocabulary is empty")
        self.has_template = True

    def __call__(self, chat: Chat) -> list[int]:
        from vllm.exceptions import ChatTemplateResolutionError
        from vllm.renderers import ChatParams

        options = {"add_generation_prompt": True, "tools": chat.tools}
        params = ChatParams(chat_template_kwargs=options)
        try:
            _, [prompt] = self._renderer.render_chat([chat.messages], params)
        except ChatTemplateResolutionError:
            self.has_template = False
            return self._tokenizer.encode(chat.plain_text())
        except Exception as error:  # A template can raise anything.
            raise ValueError(f"{chat.source}: {error}") from None
        return prompt["prompt_token_ids"]


def text_workloads(
    kinds: Mapping[str, Prompts], batch_sizes: Sequence[int], output_len: int
) -> list[Workload]:
    """Lone requests are timed kind by kind. Larger batches mix the kinds."""
    mixed = {"": list(chain(*zip(*kinds.values(), strict=True)))}
    workloads = []
    for size in batch_sizes:
        for kind, prompts in (kinds if size == 1 else mixed).items():
            name = f"{kind}, batch {size}" if kind else f"batch {size}"
            filled = list(islice(cycle(prompts), len(prompts) + -len(prompts) % size))
            # Answers may end: past its end a model repeats itself, which flatters drafts.
            workloads.append(Workload(name, filled, output_len, {"temperature": 0}, size))
    return workloads
