"""A mock H100, on which unmodified vLLM, torch and Triton compile, capture and run.

`python -m tests.mock_gpu COMMAND` runs a command on it. docs/cuda.md says what it can
and cannot show.
"""

import os
from functools import cache

# The folder of the build and of all compile caches. Set only under the mock.
HOME = "MOCK_GPU_HOME"
TIMED = "MOCK_GPU_TIMED"


def is_active():
    return HOME in os.environ


@cache
def install():
    """Make kernels compute, or take time. vLLM calls this in each of its processes."""
    from tests.mock_gpu import adapters, native

    adapters.install()
    if TIMED in os.environ:
        from tests.mock_gpu import scripted_model

        native.state.timed = True
        scripted_model.install()
    else:
        from tests.mock_gpu import dispatch

        dispatch.install()
