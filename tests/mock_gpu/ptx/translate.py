"""Turns one kernel's PTX into a C file, statement by statement."""

import re

from tests.mock_gpu.ptx import arithmetic, effects
from tests.mock_gpu.ptx.operands import Instruction, Registers, bits

_INSTRUCTIONS = arithmetic.INSTRUCTIONS | effects.INSTRUCTIONS
_NOISE = re.compile(r"//.*|^\s*\.(loc|file|pragma)\s.*", re.M)
_ENTRY = re.compile(
    r"\.entry\s+\w+\s*\((?P<parameters>.*?)\).*?\{(?P<body>.*?)"
    r"^\}\s*(?=\.section|\.func|\.visible|\Z)",
    re.S | re.M,
)
_PARAMETER = re.compile(r"\.param\s+\.(\w+)[^,]*?(\w+_param_\d+)")
_TABLE = re.compile(
    r"^\.(?:global|const)\s+\.align \d+ \.(\w+) ([\w$]+)\[(\d+)\](?: = (\{.*?\}))?;", re.M
)
_LOCAL = re.compile(r"\.local .* (\w+)\[(\d+)\]")
_STATEMENT = re.compile(r"(?:@(?P<guard>\S+) )?(?P<name>\S+) ?(?P<operands>.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")


def translate(ptx):
    ptx, registers, head, sizes = _NOISE.sub("", ptx), Registers(), [], []
    entry = _ENTRY.search(ptx)
    for index, (kind, name) in enumerate(_PARAMETER.findall(entry["parameters"])):
        registers.symbols[name] = f"(u64)(ptx_parameters + {index})"
        sizes.append(str(max(bits(kind) // 8, 1)))
    for kind, name, size, values in _TABLE.findall(ptx):
        head.append(f"static u{bits(kind)} {name}[{size}] = {values or '{0}'};")
        registers.symbols[name] = f"(u64){name}"

    # With a semicolon, a label is a statement like any other.
    body = re.sub(r"^\s*([$\w]+):", r"\1:;", entry["body"], flags=re.M)
    statements = (" ".join(text.split()).lstrip("{} ") for text in body.split(";"))
    code = [_statement(registers, text) for text in statements if text]
    return "\n".join(
        [
            *head,
            f"const int parameter_sizes[] = {{{', '.join([*sizes, '0'])}}};",
            "void kernel(void) {",
            f"u64 {', '.join(sorted(registers.used | {'unused'}))};",
            *code,
            "}",
        ]
    )


def _statement(registers, text):
    if local := _LOCAL.match(text):
        registers.symbols[local[1]] = f"(u64){local[1]}"
        return f"char {local[1]}[{local[2]}];"
    if text.startswith("."):
        return ""
    if text.endswith(":"):
        return f"{text};"
    parts = _STATEMENT.match(text)
    opcode, *modifiers = parts["name"].split(".")
    operands = [operand.strip() for operand in _OPERAND.findall(parts["operands"])]
    op = Instruction(opcode, modifiers, operands)
    try:
        code = f"{{ {_INSTRUCTIONS[opcode](registers, op)} }}"
    except (LookupError, ValueError, NotImplementedError) as error:
        raise NotImplementedError(f"the mock GPU cannot run `{text}`") from error
    if parts["guard"]:
        code = f"if ({registers.raw(parts['guard'])}) {code}"
    if opcode in ("st", "atom", "red") and op.has("global"):
        # A warp is in lockstep: all its earlier loads precede a store, and none later.
        code = f"ptx_sync_warp(); {code} ptx_sync_warp();"
    return code
