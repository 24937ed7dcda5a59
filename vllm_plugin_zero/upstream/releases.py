"""The releases of vLLM that the plugin supports."""

from importlib.metadata import version

# Oldest first. pyproject.toml and the Makefile state the same range.
SUPPORTED = "0.35", "0.36"


def installed_release() -> str:
    """Without the patch number, such as "0.36"."""
    return ".".join(_installed_version().split(".")[:2])


def version_problem() -> str | None:
    if installed_release() in SUPPORTED:
        return None
    return (
        f"vllm-plugin-zero {version('vllm-plugin-zero')} supports vLLM "
        f"{SUPPORTED[0]}.x to {SUPPORTED[-1]}.x, but vLLM {_installed_version()} "
        "is installed"
    )


def _installed_version() -> str:
    import vllm

    return vllm.__version__
