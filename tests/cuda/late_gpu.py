"""A model of a GPU that runs queued work as late as CUDA allows.

Work waits on its stream until the host synchronises with an event behind it. So a
result that is read too early is stale, and a host buffer that is rewritten too early
reaches the device with the wrong contents. Graphs are the strict CPU recorder's.
"""

from collections import deque
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from vllm_plugin_zero.cpu import recorder
from vllm_plugin_zero.cpu.scratch_pool import ScratchPool

aten = torch.ops.aten
_READ_NOTHING = (aten.empty, aten.empty_like, aten.lift_fresh)


class Stream:
    device = torch.device("cpu")

    def __init__(self, *args, **kwargs):
        self.queue, self.finished = deque(), 0

    @property
    def end(self):
        return self.finished + len(self.queue)

    def run_until(self, place):
        with _disable_current_modes(), torch.inference_mode():
            while self.finished < place:
                self.finished += 1
                self.queue.popleft()()

    def synchronize(self):
        self.run_until(self.end)

    def wait_stream(self, other):
        self.queue.append(partial(other.run_until, other.end))


class Event:
    def __init__(self, **options):
        self.synchronize = lambda: None

    def record(self, stream=None):
        stream = stream or gpu.current
        self.synchronize = partial(stream.run_until, stream.end)

    def elapsed_time(self, other):
        return 1.0


class Graph:
    def replay(self):
        gpu.current.queue.append(self.recording)
        gpu.most_queued_rounds = max(
            gpu.most_queued_rounds,
            sum(isinstance(work, recorder.Recording) for work in gpu.current.queue),
        )


class _Delay(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = partial(func, *args, **(kwargs or {}))
        blocking = func is aten.copy_.default and not any(args[2:])
        if blocking and args[0].untyped_storage().data_ptr() in gpu.pinned:
            return call()  # From host to host.
        if func._schema.is_mutable:
            gpu.current.queue.append(call)
            return args[0]
        if not func.is_view and func.overloadpacket not in _READ_NOTHING:
            gpu.current.synchronize()
        return call()


class LateGpu:
    def __init__(self):
        self.default = self.current = Stream()
        self.pinned, self.pool = {}, ScratchPool()
        self.most_queued_rounds = 0
        self._delaying = False

    def host_buffer(self, like):
        buffer = torch.zeros_like(like)
        self.pinned[buffer.untyped_storage().data_ptr()] = buffer
        return buffer

    @contextmanager
    def delaying(self):
        with patch.object(self, "_delaying", True), _Delay():
            yield

    @contextmanager
    def installed(self):
        run = InterpretedFunction.run

        def launch(kernel, *args, **kwargs):
            def call(args, kwargs):
                run(kernel, *args, **kwargs)

            if self._delaying:
                self.current.queue.append(partial(call, args, kwargs))
            else:
                recorder.opaque_call(call, args, kwargs)

        @contextmanager
        def capture(graph, pool, stream):
            assert stream is not self.default, "CUDA cannot capture the default stream"
            with recorder.recording(self.pool) as graph.recording:
                yield

        replacements = {
            "Stream": Stream,
            "Event": Event,
            "CUDAGraph": Graph,
            "graph": capture,
            "stream": partial(patch.object, self, "current"),
            "set_stream": partial(setattr, self, "current"),
            "current_stream": lambda device=None: self.current,
            "default_stream": lambda device=None: self.default,
            "current_device": lambda: 0,
            "get_device_capability": lambda device=None: (9, 0),
        }
        with ExitStack() as stack:
            stack.enter_context(patch.multiple(torch.cuda, **replacements))
            stack.enter_context(patch.object(InterpretedFunction, "run", launch))
            yield


gpu = LateGpu()
