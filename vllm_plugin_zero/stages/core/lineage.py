"""Finds the class that defines what a model state or metadata builder does in a step.

A subclass that changes only its set-up bursts like its base.
"""

# Methods of model states and metadata builders that no step calls.
_SET_UP = {
    "__init__",
    "initialize_kv_cache",
    "get_supported_generation_tasks",
    "get_cudagraph_support",
    "get_varlen_cudagraph_max_query_len",
}


def step_class(kind: type) -> type:
    """The nearest of `kind` and its bases that overrides a method of a step."""
    for place, candidate in enumerate(kind.__mro__, 1):
        inherited = {name for base in kind.__mro__[place:] for name in vars(base)}
        for name in (vars(candidate).keys() & inherited) - _SET_UP:
            # Functions and properties, but not constants or classes.
            if hasattr(type(vars(candidate)[name]), "__get__") and name[:2] != "__":
                return candidate
    return kind
