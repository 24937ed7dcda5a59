"""The linter that keeps vLLM's private names in upstream/."""

import pytest

from tools.private_names import foreign_names


@pytest.mark.parametrize(
    "code",
    [
        "speculator._hidden(1)",
        "manager._hidden = 1",
        "from vllm import _hidden",
        "from vllm._hidden import name",
        "apply_hijack(LLM, '_hidden', patch)",
        "replace('vllm.module._hidden')",
        "class A(B):\n def _hidden(self): pass",
        "class A(B):\n def f(self): return self._hidden",
        "class A(B):\n def _hidden(self): self._hidden(), super()._hidden()",
    ],
)
def test_a_foreign_name_is_found(code):
    assert [name for _, name in foreign_names(code)] == ["_hidden"]


def test_a_modules_own_names_are_not():
    code = "class A:\n def _f(self): self._x = 1\n def g(self): self._f(self._x)"
    assert not list(foreign_names(code))
