"""`vllm-zero doctor`: would the plugin work here, and if not, why?"""

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points, version
from typing import Any

from vllm_plugin_zero import startup
from vllm_plugin_zero.cli import verdict
from vllm_plugin_zero.cli.pasted import Command, read_command
from vllm_plugin_zero.config import SWITCH_VARIABLES, Switches
from vllm_plugin_zero.hijack import list_hijacks
from vllm_plugin_zero.metrics.cards import CARDS
from vllm_plugin_zero.upstream.releases import version_problem

_SWITCH = "VLLM_ZERO_OVERHEAD"


class Problem(str):
    """A line of the report that makes the command fail."""


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the installation",
        description="Checks versions, platform, switches and the code of vLLM's that the "
        "plugin relies on. With a model, it says instead whether that would burst, and "
        "whether its weights fit. It takes the flags of `vllm serve`, or a whole pasted "
        "command, which it never runs. Exits with 1 on a problem or a refusal.",
        usage="%(prog)s [--verbose]\n"
        "       %(prog)s [--device CARD] (MODEL [FLAG ...] | COMMAND | -)",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--device", type=str.lower, choices=CARDS, help="judge a model for this GPU"
    )
    parser.add_argument("--verbose", action="store_true", help="also list the patches")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace, rest: list[str]) -> int:
    if rest and args.verbose:
        raise ValueError("--verbose lists the installation's patches, and takes no model")
    if rest:
        return _judge(read_command(rest), args.device)
    if args.device:
        raise ValueError("--device needs a model or a command")
    problems = 0
    for title, check in (
        ("Versions", _versions),
        ("Switches", _switches),
        ("Platform", _platform),
        ("Other platform plugins", _rivals),
        ("The code of vLLM's that the plugin relies on", _contract),
        ("Patches", lambda: _patches(args.verbose)),
    ):
        lines: list[str] = []
        try:
            lines.extend(check())
        except Exception as error:  # One broken part must not hide the others.
            lines.append(Problem(f"{type(error).__name__}: {error}"))
        print(title)
        for line in lines:
            problems += isinstance(line, Problem)
            print(f"  {'PROBLEM: ' * isinstance(line, Problem)}{line}")
    print(f"\nProblems: {problems or 'none'}")
    return int(problems > 0)


def _judge(command: Command, card: str | None) -> int:
    switch = _switch(command)
    os.environ.update({_SWITCH: "1"} | command.variables)
    off = None if Switches.from_env().overhead else f"{_SWITCH} is off"
    if "zero" not in os.environ.pop("VLLM_PLUGINS", "zero").split(","):
        off = "VLLM_PLUGINS does not name zero"
    verdict.prepare(card)
    found = verdict.judge(command.flags)
    # These import vLLM, which `prepare` must precede.
    from vllm_plugin_zero.cli.remarks import remarks
    from vllm_plugin_zero.cli.weights import weigh

    lines = [f"Not taken into account: {name}" for name in command.ignored]
    if (config := found.config) is not None:
        fit, weights = weigh(config, found.skeleton)
        lines += [f"Weights: {weights}", f"Switch: {switch}"]
        if not fit:
            found = found._replace(outcome="refused", reason="its weights cannot fit")
        elif off is not None:
            found = found._replace(outcome="stock step", reason=off)
        elif found.outcome == "burst":
            lines += remarks(found, config)
    would = {"burst": "burst", "stock step": "take stock steps", "refused": "be refused"}
    place = f"On {verdict.device_name()}, {found.model}"
    print(f"{place} would {would[found.outcome]}: {found.reason}", *lines, sep="\n")
    return int(found.outcome == "refused")


def _switch(command: Command) -> str:
    if _SWITCH in command.variables:
        return f"The command sets {_SWITCH}={command.variables[_SWITCH]}."
    if Switches.from_env().overhead:
        return f"The command does not set {_SWITCH}=1, but this shell does."
    return f"Missing. Nothing bursts until you put {_SWITCH}=1 before `vllm serve`."


def _versions() -> Iterator[str]:
    yield f"Python {platform.python_version()}"
    for name in ("vllm-plugin-zero", "vllm", "torch", "triton", "transformers", "numba"):
        yield f"{name} {version(name)}"
    if (problem := version_problem()) is not None:
        yield Problem(problem)


def _switches() -> Iterator[str]:
    switches = Switches.from_env()
    for variable, name in SWITCH_VARIABLES.items():
        unset = not os.environ.get(variable, "").strip()
        if unset and name in ("burst_ms", "max_rounds"):
            yield f"{variable} is unset, so the engine chooses"
        else:
            yield f"{variable}={getattr(switches, name):g}"


def _platform() -> Iterator[str]:
    from vllm import envs
    from vllm.platforms import current_platform

    active = f"{type(current_platform).__module__}.{type(current_platform).__name__}"
    ours, reason = startup.platform_and_reason()
    if not entry_points(group="vllm.platform_plugins", name="zero"):
        yield Problem("the plugin is not registered with vLLM; install it with pip")
    elif envs.VLLM_PLUGINS is not None and "zero" not in envs.VLLM_PLUGINS:
        yield Problem("VLLM_PLUGINS does not name zero, so vLLM skips the plugin")
    else:
        yield f"{active}, because {reason}"
        if ours is None and Switches.from_env().overhead:
            yield Problem("VLLM_ZERO_OVERHEAD has no effect on this platform")


def _rivals() -> Iterator[str]:
    if not (rivals := startup.rival_plugins()):
        yield "none"
    for name, claims in rivals.items():
        yield f"{name}: {'claims this machine' if claims else 'steps aside'}"


def _contract() -> Iterator[str]:
    from vllm_plugin_zero.upstream import contract

    changed = contract.changed("rounds") + contract.changed("cpu")
    total = sum(entry.part != "review" for entry in contract.entries())
    yield f"{total - len(changed)} of {total} match"
    for entry in changed:
        outcome = "stock steps for" if entry.part == "rounds" else "the CPU refuses"
        yield Problem(f"{entry} has changed, so {outcome} {entry.feature}")


def _patches(verbose: bool) -> Iterator[str]:
    startup.activate()
    if startup.platform_and_reason()[0] == startup.CPU_PLATFORM:
        import_module("vllm_plugin_zero.cpu.worker").install_patches()
    yield f"{len(list_hijacks())} applied" + ("" if verbose else "; --verbose lists them")
    if verbose:
        yield from map(str, list_hijacks())
