"""Keeps a fault's damage from the next test. Only the mock GPU survives a fork."""

import multiprocessing

import torch


def in_a_fork(function, *args):
    """Returns the function's result or its error's text, and the mock's complaints."""
    from tests.mock_gpu.native import take_violations

    ours, theirs = multiprocessing.Pipe(duplex=False)

    def run():
        torch.cuda._is_in_bad_fork = lambda: False
        try:
            result = function(*args)
        except Exception as error:
            result = repr(error)
        theirs.send((result, "\n".join(take_violations())))

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        child.join()
