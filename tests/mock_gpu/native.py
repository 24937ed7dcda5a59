"""The controls and counters of the mock's library."""

import ctypes
import threading
from contextlib import contextmanager

import torch


class State(ctypes.Structure):
    """`State` of library/mock.h, which explains the fields."""

    _fields_ = (
        ("computing", ctypes.c_long),
        ("late", ctypes.c_long),
        ("timed", ctypes.c_long),
        ("twinned", ctypes.c_long),
        ("launch_seconds", ctypes.c_double),
        ("program_seconds", ctypes.c_double),
        ("host_byte_seconds", ctypes.c_double),
        ("closed_kernels", ctypes.c_long),
        ("launches", ctypes.c_long),
        ("bytes_to_host", ctypes.c_long),
        ("busy_seconds", ctypes.c_double),
    )


library = ctypes.CDLL("libcuda.so.1")
library.mock_state.restype = ctypes.POINTER(State)
library.mock_take_violations.restype = ctypes.c_char_p
library.mock_submit_twin.argtypes = ctypes.c_void_p, ctypes.c_long
library.mock_spend.argtypes = ctypes.c_void_p, ctypes.c_double
library.mock_zero.argtypes = ctypes.c_void_p, ctypes.c_size_t
state = library.mock_state().contents


def take_violations():
    """The misuses since the last call, even those whose errors somebody caught."""
    return library.mock_take_violations().decode().splitlines()


@contextmanager
def setting(name, value):
    before = getattr(state, name)
    setattr(state, name, value)
    try:
        yield
    finally:
        setattr(state, name, before)


_counting = threading.RLock()


@contextmanager
def twinned():
    """A count, since the operators of several threads can overlap."""
    with _counting:
        state.twinned += 1
    try:
        yield
    finally:
        with _counting:
            state.twinned -= 1


@contextmanager
def running_late():
    """Work waits until the host synchronises with it. For one host thread only.

    A result that is read too early is then stale, and a host buffer that is rewritten
    too early reaches the device with the wrong contents.
    """
    with setting("late", True):
        try:
            yield
        finally:
            torch.cuda.synchronize()
