"""Instructions that compute within one thread. Each function returns C statements."""

from tests.mock_gpu.ptx.operands import FLOATS, bits, elements, integer

_ANY_TYPE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "neg": "-{0}",
    "not": "~{0}",
}
# {f} is the suffix of C's single-precision functions.
_FLOAT = _ANY_TYPE | {
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "fma{f}({0}, {1}, {2})",
    "mad": "fma{f}({0}, {1}, {2})",
    "min": "fmin{f}({0}, {1})",
    "max": "fmax{f}({0}, {1})",
    "abs": "fabs{f}({0})",
    "copysign": "copysign{f}({1}, {0})",
    "ex2": "exp2f({0})",
    "lg2": "log2f({0})",
    "sqrt": "sqrt({0})",
    "rsqrt": "1 / sqrt({0})",
    "rcp": "1 / {0}",
    "sin": "sinf({0})",
    "cos": "cosf({0})",
    "tanh": "tanhf({0})",
}
# {wide} holds a whole product, and {shift} selects its half.
_INTEGER = _ANY_TYPE | {
    "mul": "({wide}){0} * {1} >> {shift}",
    "mad": "(({wide}){0} * {1} >> {shift}) + {2}",
    "div": "{1} ? {0} / {1} : -1",
    "rem": "{1} ? {0} % {1} : -1",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) - 64 + {bits} : {bits}",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def expression(opcode, modifiers, kind, values):
    if kind not in FLOATS:
        size, sign = bits(kind), integer(kind)[0]
        return _INTEGER[opcode].format(
            *values,
            wide=f"{sign}{128 if size == 64 else 64}",
            shift=size if "hi" in modifiers else 0,
            bits=size,
        )
    if opcode == "fma" and kind == "f32" and modifiers[0] in ("rm", "rz"):
        return f"fma_{modifiers[0]}({', '.join(values)})"
    result = _FLOAT[opcode].format(*values, f="" if kind == "f64" else "f")
    if "NaN" in modifiers:
        return f"__builtin_isunordered({', '.join(values)}) ? NAN : {result}"
    return result


def compute(registers, op):
    (target, *sources), kind = op.operands, op.type
    if op.has("cc"):
        return with_carry(registers, op)
    if kind.endswith("x2"):
        halves = zip(*(registers.halves(source, kind) for source in sources), strict=True)
        results = (expression(op.opcode, op.modifiers, kind[:-2], h) for h in halves)
        return registers.write_halves(target, kind, *results)
    result = f"{kind[0]}{2 * bits(kind)}" if op.has("wide") else kind
    values = list(map(registers.read, sources, [kind, kind, result]))
    return registers.write(
        target, result, expression(op.opcode, op.modifiers, kind, values)
    )


def with_carry(registers, op):
    (target, *sources), size = op.operands, bits(op.type)
    terms = [registers.read(source, f"u{size}") for source in sources]
    if op.opcode.startswith("mad"):
        factors = [registers.read(source, op.type) for source in sources[:2]]
        terms[:2] = [f"(u{size})({expression('mul', op.modifiers, op.type, factors)})"]
    if op.opcode.endswith("c"):
        terms.append(registers.raw("carry"))
    total = (" - " if op.opcode.startswith("sub") else " + ").join(terms)
    carry = registers.write("carry", "pred", f"sum >> {size}") if op.has("cc") else ""
    return f"u128 sum = (u128){total};" + registers.write(target, op.type, "sum") + carry


def move(registers, op):
    target, source = op.operands
    if target[0] == "{":
        size = bits(op.type) // len(parts := elements(target))
        return f"u64 whole = {registers.raw(source)};" + "".join(
            registers.write(part, f"b{size}", f"whole >> {i * size}")
            for i, part in enumerate(parts)
        )
    if source[0] == "{":
        size = bits(op.type) // len(parts := elements(source))
        value = " | ".join(
            f"(u64){registers.read(part, f'b{size}')} << {i * size}"
            for i, part in enumerate(parts)
        )
    else:
        value = (
            registers.read(source, "pred") if op.type == "pred" else registers.raw(source)
        )
    return f"{registers.raw(target)} = {value};"


def select(registers, op):
    return "{0} = {3} ? {1} : {2};".format(*map(registers.raw, op.operands))


def compare(registers, op):
    (targets, *sources), test = op.operands, op.modifiers[0]

    def condition(a, b):
        if "f" not in op.type:
            return f"{a} {_COMPARISONS[test]} {b}"
        unordered = f"__builtin_isunordered({a}, {b})"
        if test in ("nan", "num"):
            return unordered if test == "nan" else f"!{unordered}"
        ordered = f"{a} {_COMPARISONS[test[:2]]} {b}"
        return (
            f"{unordered} || {ordered}"
            if len(test) == 3
            else f"!{unordered} && {ordered}"
        )

    if op.type.endswith("x2"):
        sides = [registers.halves(source, op.type) for source in sources]
    else:
        sides = [[registers.read(source, op.type)] for source in sources]
    return "".join(
        registers.write(target, "pred", condition(a, b))
        for target, a, b in zip(targets.split("|"), *sides, strict=True)
    )


def convert(registers, op):
    target, *sources = op.operands
    if op.has("tf32"):
        return registers.write(
            target, "b32", f"{registers.raw(sources[0])} + 4096 & ~8191"
        )
    to, kind = op.types
    if kind.endswith("x2"):
        return registers.write_halves(target, to, *registers.halves(sources[0], kind))
    values = [registers.read(source, kind) for source in sources]
    if to.endswith("x2"):
        return registers.write_halves(target, to, *reversed(values))
    [value] = values
    for modifier in _ROUNDINGS.keys() & op.modifiers:
        value = f"{_ROUNDINGS[modifier]}({value})"
    if kind in FLOATS and to not in FLOATS:  # Saturates, where C is undefined.
        end = 2 ** (bits(to) - (to[0] == "s"))
        least = -end if to[0] == "s" else 0
        clamped = (
            f"x != x ? 0 : x >= {end}. ? ({to}){end - 1}ull : ({to})fmax(x, {least}.)"
        )
        return f"double x = {value};" + registers.write(target, to, clamped)
    return registers.write(
        target, to, f"fmin(fmax({value}, 0), 1)" if op.has("sat") else value
    )


def shift(registers, op):
    (target, source, amount), size = op.operands, bits(op.type)
    value, by = registers.read(source, op.type), registers.read(amount, "u32")
    beyond = f"{value} >> {size - 1}" if op.type[0] == "s" else 0
    shifted = f"(u64){value} << {by}" if op.opcode == "shl" else f"{value} >> {by}"
    return registers.write(target, op.type, f"{by} >= {size} ? {beyond} : {shifted}")


def funnel_shift(registers, op):
    low, high, by = (registers.read(source, "u32") for source in op.operands[1:])
    by = f"({by} & 31)" if op.has("wrap") else f"({by} > 32 ? 32 : {by})"
    pair = f"((u64){high} << 32 | {low})"
    shifted = f"{pair} << {by} >> 32" if op.has("l") else f"{pair} >> {by}"
    return registers.write(op.operands[0], op.type, shifted)


def extract_bits(registers, op):
    target, source, *field = op.operands
    start, length = (registers.read(operand, "u8") for operand in field)
    at_top = f"(u64)({registers.read(source, op.type)} >> {start}) << (64 - {length})"
    return registers.write(
        target, op.type, f"({op.type[0]}64)({at_top}) >> (64 - {length})"
    )


def insert_bits(registers, op):
    new, old = map(registers.raw, op.operands[1:3])
    start, length = (registers.read(operand, "u8") for operand in op.operands[3:])
    merged = f"{old} & ~mask | {new} << {start} & mask"
    mask = f"u64 mask = (1ull << {length}) - 1 << {start};"
    return mask + registers.write(op.operands[0], op.type, merged)


def permute_bytes(registers, op):
    arguments = ", ".join(map(registers.raw, op.operands[1:]))
    return registers.write(op.operands[0], op.type, f"ptx_permute({arguments})")


def truth_table(registers, op):
    target, *sources, table = op.operands
    terms = [
        " & ".join(
            ("" if row >> (2 - place) & 1 else "~") + registers.raw(source)
            for place, source in enumerate(sources)
        )
        for row in range(8)
        if int(table, 0) >> row & 1
    ]
    return registers.write(target, op.type, " | ".join(terms) or "0")


INSTRUCTIONS = dict.fromkeys(_FLOAT | _INTEGER, compute) | {
    "addc": with_carry,
    "subc": with_carry,
    "madc": with_carry,
    "mov": move,
    "cvta": move,
    "selp": select,
    "setp": compare,
    "cvt": convert,
    "shl": shift,
    "shr": shift,
    "shf": funnel_shift,
    "bfe": extract_bits,
    "bfi": insert_bits,
    "prmt": permute_bytes,
    "lop3": truth_table,
}
