"""Instructions that reach beyond a thread's registers: memory, control and the warp."""

from tests.mock_gpu.ptx.arithmetic import expression
from tests.mock_gpu.ptx.operands import bits, elements, integer


def pointer(registers, op, operand):
    kind = integer(op.type)
    return f"{kind} *at = ({kind} *){registers.address(operand, op.has('shared'))};"


def load(registers, op):
    targets, source = op.operands[:2]
    return pointer(registers, op, source) + "".join(
        f"{registers.raw(target)} = at[{i}];"
        for i, target in enumerate(elements(targets))
    )


def store(registers, op):
    target, sources = op.operands[:2]
    return pointer(registers, op, target) + "".join(
        f"at[{i}] = {registers.raw(source)};"
        for i, source in enumerate(elements(sources))
    )


def copy_async(registers, op):
    if len(op.operands) < 3:  # Commits and waits: the copies have already happened.
        return ""
    target, source, size, *used = op.operands
    target, source = registers.address(target, True), registers.address(source, False)
    copied = registers.read(used[0] if used else size, "u32")
    return f"memset({target}, 0, {size}); memcpy({target}, {source}, {copied});"


def atomic(registers, op):
    targets, place, sources, *swap = ["_"] * (op.opcode == "red") + op.operands
    kind, old = op.type, registers.read("old", op.type)
    [action] = {"add", "min", "max", "and", "or", "xor", "exch", "cas"} & {*op.modifiers}
    code = pointer(registers, op, place)
    for i, source in enumerate(elements(sources)):
        new = registers.read(source, kind)
        if action == "cas":
            new = f"{old} == {new} ? {registers.read(swap[0], kind)} : {old}"
        elif action != "exch":
            new = expression(action, [], kind, [old, new])
        code += f"r_old = at[{i}]; {registers.write('new', kind, new)} at[{i}] = r_new;"
        if targets != "_":
            code += registers.write(elements(targets)[i], f"b{bits(kind)}", "r_old")
    return code


def barrier(registers, op):
    if op.has("red"):
        raise NotImplementedError("a barrier that reduces")
    return "ptx_sync_warp();" if op.has("warp") else "ptx_sync_block();"


def shuffle(registers, op):
    arguments = ", ".join(map(registers.raw, op.operands[1:4]))
    call = f"ptx_shuffle(shuffle_{op.modifiers[1]}, {arguments})"
    return registers.write(op.operands[0], op.type, call)


def vote(registers, op):
    test = {"ballot": "", "any": " != 0", "all": " == ~0u"}[op.modifiers[1]]
    votes = f"ptx_ballot({registers.raw(op.operands[1])})"
    return registers.write(op.operands[0], op.type, votes + test)


def elect(registers, op):
    lane, chosen = op.operands[0].split("|")
    return registers.write(lane, "b32", 0) + registers.write(
        chosen, "pred", "ptx_thread % 32 == 0"
    )


def reduce(registers, op):
    target, source = map(registers.raw, op.operands[:2])
    values = [registers.read(name, op.type) for name in ("new", "old")]
    combined = expression(op.modifiers[1], op.modifiers, op.type, values)
    return (
        f"r_new = {source}; for (int lane = 1; lane < 32; lane *= 2) {{"
        f"r_old = ptx_shuffle(shuffle_bfly, r_new, lane, 31);"
        f"{registers.write('new', op.type, combined)} }} {target} = r_new;"
    )


def array(registers, vectors):
    names = [name for vector in vectors for name in elements(vector)]
    return f"u32 values[] = {{{', '.join(map(registers.raw, names))}}};"


def unpack(registers, vector, first=0):
    names = enumerate(elements(vector), first)
    return "".join(f"{registers.raw(name)} = values[{i}];" for i, name in names)


def multiply_matrices(registers, op):
    kind = op.modifiers[-2]
    depth = {"tf32": 8, "e4m3": 32}.get(kind, 16)
    if not op.has(f"m16n8k{depth}") or op.type != "f32":
        raise NotImplementedError("that shape of matrix")
    call = f"ptx_mma(mma_{kind}, values);"
    return array(registers, op.operands[1:]) + call + unpack(registers, op.operands[0], 6)


def move_matrices(registers, op):
    loading = op.opcode == "ldmatrix"
    vector, place = op.operands if loading else reversed(op.operands)
    offset = f"{registers.address(place, True)} - ptx_shared"
    layout = f"{len(elements(vector))}, {int(op.has('trans'))}"
    code = array(registers, [vector]) + f"ptx_{op.opcode}(values, {offset}, {layout});"
    return code + (unpack(registers, vector) if loading else "")


def always(code):
    return lambda registers, op: code


INSTRUCTIONS = {
    "ld": load,
    "st": store,
    "cp": copy_async,
    "atom": atomic,
    "red": atomic,
    "bar": barrier,
    "barrier": barrier,
    "shfl": shuffle,
    "vote": vote,
    "elect": elect,
    "redux": reduce,
    "mma": multiply_matrices,
    "ldmatrix": move_matrices,
    "stmatrix": move_matrices,
    "bra": lambda registers, op: f"goto {op.operands[0]};",
    **dict.fromkeys(["ret", "exit"], always("return;")),
    "trap": always("ptx_trap();"),
    # Hints about caches and overlap, of which the mock has none.
    **dict.fromkeys(
        ["createpolicy", "fence", "griddepcontrol", "membar", "prefetch"], always("")
    ),
}
