"""The far end of an `EngineProcess`: `python engine_host.py DESCRIPTOR`.

It runs under any Python, such as that of another inference engine.
"""

import sys
from multiprocessing.connection import Connection

if __name__ == "__main__":
    pipe = Connection(int(sys.argv[1]))
    sys.path += pipe.recv()
    start, argument = pipe.recv()
    with start(argument) as (engine, facts):
        pipe.send(facts)
        for function, args in iter(pipe.recv, None):
            pipe.send(function(engine, *args))
