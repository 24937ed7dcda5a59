"""A stand-in rejects what it does not know."""

from types import SimpleNamespace

import pytest

from vllm_plugin_zero.cpu.stand_ins.adapter import Original, TritonLauncher, fit

pytestmark = pytest.mark.cpu
KNOWN = Original("vllm.v1.f", ignored="hint", declined="rare", added={"new": 7})


def ours(x, new):
    return NotImplemented if x is None else ("ours", x, new)


def test_a_function_gets_what_it_declares_and_leaves_the_rest_to_vllm():
    stand_in = fit(ours, lambda x, hint=0, rare=False: "theirs", KNOWN)
    assert stand_in(1, 5) == ("ours", 1, 7)
    assert stand_in(1, rare=True) == stand_in(None) == "theirs"
    assert fit(ours, lambda x, new=2: "theirs", KNOWN)(x=1) == ("ours", 1, 2)


@pytest.mark.parametrize(
    ("theirs", "complaint"),
    [(lambda x, scale=1: 0, "does not know scale"), (lambda: 0, "no longer takes x")],
)
def test_a_function_with_other_arguments_is_refused(theirs, complaint):
    with pytest.raises(ValueError, match=rf"vllm\.v1\.f, .*{complaint}"):
        fit(ours, theirs, KNOWN)


def test_so_is_a_kernel():
    kernel = SimpleNamespace(parameters=("x", "grid_rows"))
    TritonLauncher(kernel, ["x", "hint"], KNOWN)
    with pytest.raises(ValueError, match="does not know IS_NEW"):
        TritonLauncher(kernel, ["x", "IS_NEW"], KNOWN)
