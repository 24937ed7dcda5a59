import gc
import inspect
import sys
import weakref
from importlib import import_module
from types import ModuleType

import pytest

from vllm_plugin_zero.hijack import (
    MODULES,
    HijackError,
    apply_hijack,
    hijacked,
    install,
    list_hijacks,
    patches,
    undo_hijack,
)


class Base:
    limit = 1

    def greet(self, name):
        return f"hello {name}"

    @staticmethod
    def twice(value):
        return 2 * value

    @classmethod
    def label(cls):
        return cls.__name__


class Child(Base):
    pass


def shout(original, self, name):
    return original(self, name).upper()


@pytest.fixture(autouse=True)
def leaves_no_trace():
    gc.collect()  # The patches of an earlier engine's objects end with them.
    before, namespaces = list_hijacks(), (dict(vars(Base)), dict(vars(Child)))
    yield
    for hijack in list_hijacks()[len(before) :]:
        undo_hijack(hijack.target, hijack.name)
    assert list_hijacks() == before
    assert (dict(vars(Base)), dict(vars(Child))) == namespaces


def test_add_replace_and_wrap():
    apply_hijack(Base, "extra", lambda self: 7, mode="add", reason="test")
    apply_hijack(Base, "limit", 5, reason="test")
    apply_hijack(Base, "greet", shout, mode="wrap", reason="test")
    assert (Base().extra(), Base.limit, Base().greet(name="you")) == (7, 5, "HELLO YOU")
    assert list(inspect.signature(Base.greet).parameters) == ["self", "name"]


def test_an_inherited_method_is_inherited_again_after_undo():
    apply_hijack(Child, "greet", shout, mode="wrap", reason="test")
    assert (Child().greet("a"), Base().greet("a")) == ("HELLO A", "hello a")
    undo_hijack(Child, "greet")
    assert "greet" not in vars(Child)


def test_static_and_class_methods_keep_their_kind():
    apply_hijack(Child, "twice", lambda value: 3 * value, reason="test")
    apply_hijack(
        Base, "label", lambda old, cls: old(cls) + "!", mode="wrap", reason="test"
    )
    assert (Child().twice(2), Child.label()) == (6, "Child!")


def test_modules_and_objects():
    module, instance = ModuleType("module"), Base()
    module.function = function = lambda value: value
    apply_hijack(
        module, "function", lambda f, value: -f(value), mode="wrap", reason="test"
    )
    apply_hijack(
        instance, "greet", lambda f, name: f(name * 2), mode="wrap", reason="test"
    )
    assert (module.function(1), instance.greet("a")) == (-1, "hello aa")
    undo_hijack(module, "function")
    undo_hijack(instance, "greet")
    assert module.function is function
    assert not vars(instance)


def test_a_method_that_an_object_only_forwards():
    class Forwarding:
        def __getattr__(self, name):
            return getattr(Base(), name)

    outer = Forwarding()
    with hijacked(outer, "greet", lambda f, name: f(name * 2), mode="wrap", reason="x"):
        assert outer.greet("a") == "hello aa"
    assert outer.greet("a") == "hello a"


def test_a_wrapped_method_does_not_keep_its_object_alive():
    instance, before = Base(), list_hijacks()
    apply_hijack(instance, "greet", lambda f, name: f(name), mode="wrap", reason="test")
    gc.collect()
    assert list_hijacks()[-1].target is instance
    instance = weakref.ref(instance)
    gc.collect()
    assert (instance(), list_hijacks()) == (None, before)


def test_a_stub_of_a_module():
    stub = ModuleType("stub")
    with hijacked(MODULES, "not_installed", stub, mode="add", reason="test"):
        assert import_module("not_installed") is stub
        assert str(list_hijacks()[-1]) == "sys.modules.not_installed (add): test"
    assert "not_installed" not in sys.modules


def test_applying_twice_changes_nothing():
    first = apply_hijack(Base, "greet", shout, mode="wrap", reason="louder")
    patched = Base.greet
    assert apply_hijack(Base, "greet", shout, mode="wrap", reason="louder") is first
    assert Base.greet is patched
    assert str(list_hijacks()[-1]) == f"{__name__}.Base.greet (wrap): louder"


def test_a_scoped_patch_is_listed_and_ends_with_its_block():
    with (
        pytest.raises(KeyError),
        hijacked(Child, "greet", shout, mode="wrap", reason="louder"),
    ):
        assert (Child().greet("a"), list_hijacks()[-1].reason) == ("HELLO A", "louder")
        raise KeyError
    assert Child().greet("a") == "hello a"


def test_an_inner_scope_leaves_the_same_patch_in_force():
    with hijacked(Base, "limit", 5, reason="test"):
        with hijacked(Base, "limit", 5, reason="test"):
            pass
        assert Base.limit == 5
    assert Base.limit == 1


def test_two_patches_of_one_name():
    apply_hijack(Base, "greet", shout, mode="wrap", reason="louder")
    with pytest.raises(HijackError, match=r"already patched: .*Base\.greet.*louder"):
        apply_hijack(Base, "greet", lambda self, name: "", reason="quieter")


@pytest.mark.parametrize(
    ("name", "patch", "mode", "error"),
    [
        ("gone", shout, "wrap", r"Child\.gone: it does not exist"),
        ("gone", 1, "replace", "does not exist"),
        ("greet", shout, "add", "exists already"),
        ("limit", shout, "wrap", "not callable"),
        (
            "greet",
            lambda self: 0,
            "replace",
            r"expects \(self\), but it takes \(self, name\)",
        ),
        ("greet", lambda old, self, who, *rest: 0, "wrap", "signature .* has changed"),
    ],
)
def test_a_patch_that_does_not_fit(name, patch, mode, error):
    with pytest.raises(HijackError, match=error):
        apply_hijack(Child, name, patch, mode=mode, reason="test")


def test_misuse():
    with pytest.raises(ValueError, match="needs a reason"):
        apply_hijack(Base, "limit", 2, reason=" ")
    with pytest.raises(ValueError, match="mode='swap'"):
        apply_hijack(Base, "limit", 2, reason="test", mode="swap")
    with pytest.raises(HijackError, match="is not patched"):
        undo_hijack(Base, "limit")


def test_a_declared_patch_waits_for_its_module_to_be_installed(monkeypatch):
    module = ModuleType("vllm_plugin_zero.declaring", "Shout.\n\nDetails.")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr("vllm_plugin_zero.hijack._declared", {})
    vars(module).update(patches=patches, Base=Base)
    exec(
        "@patches(Base, 'greet')\n"
        "def shout(original, *args):\n"
        "    return original(*args).upper()",
        vars(module),
    )
    assert Base().greet("a") == "hello a"
    install("declaring", "declaring")
    assert (Base().greet("a"), list_hijacks()[-1].reason) == ("HELLO A", "Shout.")
