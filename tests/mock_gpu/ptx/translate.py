"""Turns one kernel's PTX into a C file, statement by statement."""

import re

from tests.mock_gpu.ptx import arithmetic, effects
from tests.mock_gpu.ptx.operands import Instruction, Registers, bits

_INSTRUCTIONS = arithmetic.INSTRUCTIONS | effects.INSTRUCTIONS
_NOISE = re.compile(r"//.*|^\s*\.(loc|file|pragma)\s.*", re.M)
# The kernel, or a function that Triton did not inline.
_DEFINITION = re.compile(
    r"^(?:\.visible )?\.(?P<kind>entry|func)\s+(?:\([^)]*\)\s*)?(?P<name>[\w$]+)\s*"
    r"\((?P<parameters>[^)]*)\)[^;{]*\{(?P<body>.*?)"
    r"^\}\s*(?=\.section|\.func|\.visible|\Z)",
    re.S | re.M,
)
_PARAMETER = re.compile(r"\.param\s+\.(\w+)[^,]*?([\w$]+_param_\d+)")
_TABLE = re.compile(
    r"^\.(?:global|const)\s+\.align \d+ \.(\w+) ([\w$]+)\[(\d+)\](?: = (\{.*?\}))?;", re.M
)
_LOCAL = re.compile(r"\.local .* (\w+)\[(\d+)\]")
# What a caller passes and gets back. A function's own parameters point at these.
_ARGUMENT = re.compile(r"\.param .* (\w+)(?:\[\d+\])?$")
_CALL = re.compile(r"(?:\((?P<result>\w+)\), )?(?P<name>[\w$]+), ?\((?P<arguments>.*)\)")
_STATEMENT = re.compile(r"(?:@(?P<guard>\S+) )?(?P<name>\S+) ?(?P<operands>.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")


def translate(ptx):
    ptx, symbols, code = _NOISE.sub("", ptx), {}, []
    for kind, name, size, values in _TABLE.findall(ptx):
        code.append(f"static u{bits(kind)} {name}[{size}] = {values or '{0}'};")
        symbols[name] = f"(u64){name}"
    definitions = list(_DEFINITION.finditer(ptx))
    for index, found in enumerate(d for d in definitions if d["kind"] == "func"):
        symbols[found["name"]] = f"function_{index}"
        code.append(_head(f"function_{index}") + ";")
    return "\n".join([*code, *(_define(found, symbols) for found in definitions)])


def _head(name):
    return f"static void {name}(void **arguments, void *result)"


def _define(found, symbols):
    registers, is_kernel = Registers(), found["kind"] == "entry"
    registers.symbols |= symbols | {"func_retval0": "(u64)result"}
    parameters = _PARAMETER.findall(found["parameters"])
    for index, (_, name) in enumerate(parameters):
        place = f"(ptx_parameters + {index})" if is_kernel else f"arguments[{index}]"
        registers.symbols[name] = f"(u64){place}"
    if is_kernel:
        sizes = "".join(f"{max(bits(kind) // 8, 1)}, " for kind, _ in parameters)
        head = f"const int parameter_sizes[] = {{{sizes}0}};\nvoid kernel(void)"
    else:
        head = _head(symbols[found["name"]])

    # With a semicolon, a label is a statement like any other.
    body = re.sub(r"^\s*([$\w]+):", r"\1:;", found["body"], flags=re.M)
    statements = (" ".join(text.split()).lstrip("{} ") for text in body.split(";"))
    code = [_statement(registers, text) for text in statements if text]
    variables = f"u64 {', '.join(sorted(registers.used | {'unused'}))};"
    return "\n".join([f"{head} {{", variables, *code, "}"])


def _call(registers, operands):
    call = _CALL.match(operands)
    if call["name"] not in registers.symbols:  # That of a failed assertion.
        return "ptx_trap();"
    arguments = f"(void *[]){{{call['arguments']}}}"
    return f"{registers.symbols[call['name']]}({arguments}, {call['result'] or 0});"


def _statement(registers, text):
    if local := _LOCAL.match(text):
        registers.symbols[local[1]] = f"(u64){local[1]}"
        return f"char {local[1]}[{local[2]}];"
    if argument := _ARGUMENT.match(text):
        registers.symbols[argument[1]] = f"(u64){argument[1]}"
        registers.used.add(f"{argument[1]}[4]")
    if text.startswith("."):
        return ""
    if text.endswith(":"):
        return f"{text};"
    parts = _STATEMENT.match(text)
    opcode, *modifiers = parts["name"].split(".")
    operands = [operand.strip() for operand in _OPERAND.findall(parts["operands"])]
    op = Instruction(opcode, modifiers, operands)
    try:
        if opcode == "call":
            code = _call(registers, parts["operands"])
        else:
            code = f"{{ {_INSTRUCTIONS[opcode](registers, op)} }}"
    except (LookupError, ValueError, NotImplementedError) as error:
        raise NotImplementedError(f"the mock GPU cannot run `{text}`") from error
    if parts["guard"]:
        code = f"if ({registers.raw(parts['guard'])}) {code}"
    if opcode in ("st", "atom", "red") and op.has("global"):
        # A warp is in lockstep: all its earlier loads precede a store, and none later.
        code = f"ptx_sync_warp(); {code} ptx_sync_warp();"
    return code
