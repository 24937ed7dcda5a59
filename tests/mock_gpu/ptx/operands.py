"""PTX types and operands as C expressions."""

import re
from typing import NamedTuple

FLOATS = ("e4m3", "f16", "bf16", "f32", "f64")
_TYPE = re.compile(r"[bus](8|16|32|64)|(b?f|[us])16x2|b?f16|f32(x2)?|f64|e4m3(x2)?|pred")
_SPECIAL = {
    "%tid.x": "ptx_thread",
    "%tid.y": "0",
    "%tid.z": "0",
    "%ntid.x": "ptx_threads",
    "%laneid": "(ptx_thread % 32)",
    "%warpid": "(ptx_thread / 32)",
    "global_smem": "0",  # Shared addresses are offsets.
} | {
    f"%{name}.{axis}": f"{array}[{index}]"
    for name, array in (
        ("ctaid", "ptx_block"),
        ("clusterid", "ptx_block"),
        ("nctaid", "ptx_grid"),
    )
    for index, axis in enumerate("xyz")
}


class Instruction(NamedTuple):
    opcode: str
    modifiers: list
    operands: list

    @property
    def types(self):
        return [word for word in self.modifiers if _TYPE.fullmatch(word)]

    @property
    def type(self):
        return self.types[-1]

    def has(self, modifier):
        return any(word.split("::")[0] == modifier for word in self.modifiers)


def bits(kind):
    if kind == "pred":
        return 1
    if kind.startswith("e4m3"):
        return 16 if kind.endswith("x2") else 8
    return int(re.search(r"\d+", kind)[0]) * (2 if kind.endswith("x2") else 1)


def integer(kind):
    """The C integer type that holds a value of this PTX type."""
    return f"{'s' if kind[0] == 's' else 'u'}{max(bits(kind), 8)}"


def elements(vector):
    return [name.strip() for name in vector.strip("{} ").split(",")]


class Registers:
    """One kernel's names. Whatever is not a known symbol or a number is a register."""

    def __init__(self):
        self.symbols, self.used = dict(_SPECIAL), set()

    def raw(self, operand):
        if operand in self.symbols:
            return self.symbols[operand]
        if operand[0] == "!":
            return "!" + self.raw(operand[1:])
        if re.match(r"0[fFdD][0-9A-Fa-f]{8}", operand):  # A float's bits.
            return f"0x{operand[2:]}ull"
        if re.match(r"-?\d", operand):
            return f"(u64){operand.rstrip('U')}ull"
        self.used.add(name := "r_" + re.sub(r"\W", "_", operand))
        return name

    def read(self, operand, kind):
        if re.match(r"-?\d+\.\d", operand):
            return f"({operand})"
        if kind in FLOATS:
            return f"as_{kind}({self.raw(operand)})"
        if kind == "pred":
            return f"({self.raw(operand)} != 0)"
        return f"({integer(kind)}){self.raw(operand)}"

    def halves(self, operand, pair):
        """The two values of a packed type such as bf16x2."""
        kind, shifts = pair[:-2], (0, bits(pair) // 2)
        cast = f"as_{kind}" if kind in FLOATS else f"({kind})"
        return [f"{cast}({self.raw(operand)} >> {shift})" for shift in shifts]

    def write(self, operand, kind, value):
        if operand == "_":
            return ""
        if kind in FLOATS:
            return f"{self.raw(operand)} = from_{kind}({value});"
        if kind == "pred":
            return f"{self.raw(operand)} = ({value}) & 1;"
        return f"{self.raw(operand)} = ({integer(kind)})({value});"

    def write_halves(self, operand, pair, low, high):
        pack = f"(u64)from_{pair[:-2]}" if pair[:-2] in FLOATS else "(u64)(u16)"
        return (
            f"{self.raw(operand)} = {pack}({low}) | {pack}({high}) << {bits(pair) // 2};"
        )

    def address(self, operand, shared):
        base, _, offset = operand.strip("[] ").partition("+")
        address = f"{self.raw(base.strip())} + ({offset or 0})"
        return f"(ptx_shared + (u32)({address}))" if shared else f"(char *)({address})"
