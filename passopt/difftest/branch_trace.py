"""Making a WebAssembly module report its branches, since Node cannot trace them as qemu does."""

from passopt.objects.wasm_module import CODE, Module

_CALL, _IS_ZERO = b"\x10", b"\x45"
_BEFORE = {"br_if": 2 * _IS_ZERO, "br_table": b""}  # any condition but zero takes the same path


def _number(value: int) -> bytes:
    """Return `value` in the format's longest form, of five bytes."""
    return bytes(value >> shift & 127 | 128 * (shift < 28) for shift in range(0, 35, 7))


def with_branches_reported(content: bytes) -> bytes:
    """Return a linked module in which each branch passes its condition through the import `branch_on`."""
    module = Module(content)
    call = _CALL + _number([name for _, name, _ in module.imports["func"]].index("branch_on"))
    code = [_number(len(module.bodies))]
    for index, (copied, end) in enumerate(module.bodies):
        body = b""
        for offset, name, _ in module.instructions(index):
            if name in _BEFORE:
                body, copied = body + content[copied:offset] + _BEFORE[name] + call, offset
        code += _number(len(body := body + content[copied:end])), body
    sections = ((kind, b"".join(code) if kind == CODE else content[start:end]) for kind, (start, end) in module.spans)
    return content[:8] + b"".join(bytes([kind]) + _number(len(payload)) + payload for kind, payload in sections)
