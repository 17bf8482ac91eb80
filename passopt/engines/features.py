"""What the policy sees of a function, read from its IR text so that both engines give the same numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

_OPCODES = (
    "ret br switch invoke unreachable landingpad add sub mul udiv sdiv urem srem shl lshr ashr and or xor fadd fsub "
    "fmul fdiv alloca load store getelementptr trunc zext sext sitofp fptosi ptrtoint icmp fcmp phi select call "
    "extractvalue insertvalue freeze shufflevector"
).split()
# Pairs of adjacent instructions are a cheap view of data flow.
_PAIRS = [
    tuple(pair.split())
    for pair in (
        "getelementptr load,getelementptr store,getelementptr getelementptr,load load,load icmp,load call,load store,"
        "load getelementptr,store store,store br,store getelementptr,call br,call ret,call icmp,call call,icmp br,"
        "icmp select,br br,br phi,br load,br call,br getelementptr,br store,br icmp,phi phi,phi br,phi ret,phi icmp,"
        "add br,add store,sext getelementptr,zext getelementptr"
    ).split(",")
]
_PHRASES = {
    "conditional_branches": b"br i1 ",
    "equality_tests": b"icmp eq ",
    "signed_tests": b"icmp s",
    "unsigned_tests": b"icmp u",
    "boolean_phis": b"phi i1 ",
    "pointer_phis": b"phi ptr ",
    "boolean_selects": b", i1 false",
    "constant_offsets": b"inbounds nuw i8, ptr",
    "global_uses": b"ptr @",
    "memcpy_calls": b"@llvm.mem",
    "lifetime_markers": b"@llvm.lifetime",
    "intrinsic_calls": b"@llvm.",
    "tail_calls": b"tail call",
    "volatile_accesses": b" volatile ",
    "byte_values": b" i8 ",
    "word_values": b" i32 ",
    "wide_values": b" i64 ",
    "vector_values": b" x i",
    "no_wrap_flags": b" nsw ",
}
_SHAPE = (
    "instructions blocks arguments loops loop_blocks joins wide_joins phi_inputs constant_phi_inputs switch_cases "
    "constant_stores repeated_expressions repeated_loads repeated_store_targets repeated_callees repeated_shapes"
).split()

FEATURE_NAMES = (
    *_SHAPE,
    *(f"op_{name}" for name in _OPCODES),
    *(f"pair_{first}_{second}" for first, second in _PAIRS),
    *_PHRASES,
)

_OPCODE_KEYS = [name.encode() for name in _OPCODES]
_PAIR_KEYS = [(first.encode(), second.encode()) for first, second in _PAIRS]
_INSTRUCTION = re.compile(rb"\n  (?:%\S+ = )?(?:tail |musttail |notail )?([a-z]\w*)([^\n!]*)")
_LABEL = re.compile(rb"\n([^\s:]+):(?: +; preds = ([^\n]*))?")
_CALLEE = re.compile(rb"(@[^\s(]+)\(")
_LITERAL_INPUT = re.compile(rb"\[ [^%]")
_LITERAL_STORE = re.compile(rb"\n  store \w+ [^%]")
_CASE = re.compile(rb"\n    i\d")


def _repeats(items: Sequence[object]) -> int:
    return len(items) - len(set(items))


def extract_features(function: bytes) -> tuple[int, ...]:
    """Return the counts that FEATURE_NAMES names, for one function's text."""
    header, _, body = function[function.index(b"define ") :].partition(b"\n")
    body = b"\n" + body
    instructions = _INSTRUCTION.findall(body)
    opcodes = [opcode for opcode, _ in instructions]
    labels = _LABEL.findall(body)
    position = {b"%" + name: index for index, (name, _) in enumerate(labels)}
    predecessors = [sources.split(b", ") for _, sources in labels]
    # An edge from a later block closes a loop; the blocks between stand for its body.
    spans = [max(position.get(source, -1) for source in sources) - index for index, sources in enumerate(predecessors)]
    shape = (
        len(opcodes),
        len(labels) + 1,
        header.count(b"%"),
        sum(span >= 0 for span in spans),
        sum(span + 1 for span in spans if span >= 0),
        sum(len(sources) == 2 for sources in predecessors),
        sum(len(sources) > 2 for sources in predecessors),
        body.count(b"[ "),
        len(_LITERAL_INPUT.findall(body)),
        len(_CASE.findall(body)),
        len(_LITERAL_STORE.findall(body)),
        _repeats([(opcode, rest) for opcode, rest in instructions if opcode not in (b"br", b"load", b"alloca")]),
        _repeats([rest for opcode, rest in instructions if opcode == b"load"]),
        _repeats([rest.partition(b", ")[2] for opcode, rest in instructions if opcode == b"store"]),
        _repeats([name for name in _CALLEE.findall(body) if not name.startswith(b"@llvm.")]),
        _repeats(list(zip(*(opcodes[start:] for start in range(6)), strict=False))),
    )
    counts, pairs = Counter(opcodes), Counter(pairwise(opcodes))
    return (
        *shape,
        *(counts[name] for name in _OPCODE_KEYS),
        *(pairs[pair] for pair in _PAIR_KEYS),
        *(body.count(phrase) for phrase in _PHRASES.values()),
    )
