"""One function's control and data flow as a graph, which is the same from either engine."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

Value = TypeVar("Value", bound=Hashable)

# In the order of LLVM's C API, which numbers them from 1. It has no opcode where this has a dash.
OPCODES = """- ret br switch indirectbr invoke - unreachable add fadd sub fsub mul fmul udiv sdiv fdiv urem srem frem
    shl lshr ashr and or xor alloca load store getelementptr trunc zext sext fptoui fptosi uitofp sitofp fptrunc fpext
    ptrtoint inttoptr bitcast icmp fcmp phi call select - - va_arg extractelement insertelement shufflevector
    extractvalue insertvalue fence cmpxchg atomicrmw resume landingpad addrspacecast cleanupret catchret catchpad
    cleanuppad catchswitch fneg callbr freeze ptrtoaddr br br""".split()
# Clients store these indices in their models, so add only at the end.
NODE_LABELS = (
    *("other", "argument", "integer", "constant", "global", "function"),
    *dict.fromkeys(name for name in OPCODES if name != "-"),
)
NODE_TYPES = ("other", "void", "integer", "float", "pointer", "vector", "aggregate")
CONTROL, DATA, INCOMING = range(3)

_TYPES_BY_KIND = {  # as LLVMTypeKind numbers them
    **{0: "void", 8: "integer", 10: "aggregate", 11: "aggregate", 12: "pointer", 13: "vector", 17: "vector"},
    **dict.fromkeys((1, 2, 3, 4, 5, 6, 18), "float"),
}
INTEGER_KIND = 8
_CASE = re.compile(rb"\n +(i\d+ \S+), label ")
_BOOLEANS = {b"true": 1, b"false": 0}


class Node(NamedTuple):
    """An instruction, or a value that instructions use."""

    label: str
    type: str
    bits: int = 0  # of an integer type
    value: int = 0  # of an integer constant
    block: int = -1  # of an instruction


class Edge(NamedTuple):
    """CONTROL leads to an instruction that may run next, and DATA from an operand to its instruction.

    INCOMING leads from a block's last instruction to a phi, with the position of the operand that comes that way.
    """

    source: int
    target: int
    kind: int
    position: int  # among the successors, or the operands


class FlowGraph(NamedTuple):
    """The nodes are the instructions in order, the arguments, and then each other value where it is first used."""

    nodes: list[Node]
    edges: list[Edge]


class FunctionReader(Protocol[Value]):
    """The questions that an engine answers about the values of one function."""

    def arguments(self) -> Iterable[Value]: ...

    def blocks(self) -> dict[Value, list[Value]]:
        """Return each block's instructions, in order."""

    def opcode(self, instruction: Value) -> str: ...

    def operands(self, instruction: Value) -> Sequence[Value]: ...

    def successors(self, terminator: Value) -> Iterable[Value]: ...

    def incoming(self, phi: Value) -> Iterable[Value]:
        """Return the block that each operand comes from."""

    def label(self, operand: Value) -> str:
        """Return `integer`, `constant`, `global`, `function` or `other`, for a value from outside the function."""

    def type(self, value: Value) -> tuple[int, int]:
        """Return the LLVMTypeKind of a value's type, and its bits if it is an integer."""

    def text(self, value: Value) -> bytes: ...


def _integer(printed: bytes) -> Node:
    width, number = printed.split()
    return Node("integer", "integer", int(width[1:]), _BOOLEANS[number] if number in _BOOLEANS else int(number))


def flow_graph(reader: FunctionReader[Value]) -> FlowGraph:
    """Return the graph of the function that `reader` reads."""
    nodes: list[Node] = []
    edges: list[Edge] = []
    indices: dict[Hashable, int] = {}

    def add(key: Hashable, node: Node) -> int:
        if key not in indices:
            indices[key] = len(nodes)
            nodes.append(node)
        return indices[key]

    def described(value: Value, label: str, block: int = -1) -> Node:
        kind, bits = reader.type(value)
        return Node(label if label in NODE_LABELS else "other", _TYPES_BY_KIND.get(kind, "other"), bits, 0, block)

    def operand(value: Value) -> int:
        if value not in indices:
            node = described(value, reader.label(value))
            if node.label == node.type == "integer":
                node = _integer(reader.text(value))
                indices[value] = add(node, node)
            else:
                add(value, node._replace(label="constant") if node.label == "integer" else node)
        return indices[value]

    blocks = reader.blocks()
    for number, instructions in enumerate(blocks.values()):
        for instruction in instructions:
            add(instruction, described(instruction, reader.opcode(instruction), number))
    for argument in reader.arguments():
        add(argument, described(argument, "argument"))
    for instructions in blocks.values():
        for instruction in instructions:
            at, values = indices[instruction], [each for each in reader.operands(instruction) if each not in blocks]
            if nodes[at].label == "switch":  # from LLVM 22 its cases are not operands
                cases = map(_integer, _CASE.findall(reader.text(instruction)))
                sources = [operand(values[0]), *(add(case, case) for case in cases)]
            else:
                sources = [operand(value) for value in values]
            edges += [Edge(source, at, DATA, position) for position, source in enumerate(sources)]
            if nodes[at].label == "phi":
                ends = [indices[blocks[block][-1]] for block in reader.incoming(instruction)]
                edges += [Edge(end, at, INCOMING, position) for position, end in enumerate(ends)]
            following = [at + 1]
            if instruction is instructions[-1]:
                following = [indices[blocks[block][0]] for block in reader.successors(instruction)]
            edges += [Edge(at, target, CONTROL, position) for position, target in enumerate(following)]
    return FlowGraph(nodes, edges)
