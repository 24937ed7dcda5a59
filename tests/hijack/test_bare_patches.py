"""The linter that sends every patch through the registry."""

import pytest

from tools.private_names import bare_patches


@pytest.mark.parametrize(
    "code",
    [
        "import vllm.envs\nvllm.envs.LIMIT = 1",
        "from vllm import LLM\nLLM.generate = other",
        "from vllm import LLM as A\nsetattr(A, name, other)",
        "import sys\nsys.modules['a'] = None",
        "import sys\nsys.modules.setdefault('a', stub)",
        "model.forward = lambda: 1",
        "model.forward = partial(other, 1)",
        "def ours(): pass\nmodel.forward = ours",
        "class A:\n def f(self): self.old, self.model.f = self.model.f, self.f",
    ],
)
def test_a_bare_patch_is_found(code):
    assert len(list(bare_patches(code))) == 1


@pytest.mark.parametrize(
    "code",
    [
        "request.num_tokens = 1",
        "self.callback = lambda: 1",
        "import os\nos.environ['A'] = '1'",
        "from vllm_plugin_zero import startup\nstartup.card = card",
    ],
)
def test_writing_data_is_none(code):
    assert not list(bare_patches(code))
