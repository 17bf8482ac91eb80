"""A WebAssembly file as the wasm-tools library decodes it. It is loaded only once there is such a file to read."""

from collections import defaultdict
from typing import NamedTuple

from wasm_tools.parser import BinaryReader, WasmParseError

Damaged = WasmParseError
CUSTOM, CODE = 0, 10  # kinds of section


class Signature(NamedTuple):
    """The types that a function takes and gives."""

    parameters: tuple[str, ...]
    results: tuple[str, ...]

    def __str__(self) -> str:
        return f"({', '.join(self.parameters)}) -> ({', '.join(self.results)})"


class Span(NamedTuple):
    start: int
    end: int


class Module(BinaryReader):  # type: ignore[misc]
    """What the library finds in a file. It is its own delegate, and leaves the instructions for when they are asked."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content, self)
        self.spans: list[tuple[int, Span]] = []
        self.custom: dict[str, Span] = {}
        self.types: list[Signature] = []
        self.signatures: list[int] = []  # of imported functions, and then of the module's own
        self.imports: dict[str, list[tuple[str, str, dict[str, int]]]] = defaultdict(list)  # by kind
        self.exports: list[tuple[str, str, int]] = []
        self.limits: list[object] = []  # of its own memories
        self.bodies: list[Span] = []
        self.code_starts: list[int] = []  # in each body, after its locals
        self.segments: list[Span] = []
        self.read_module()

    def on_error(self, message: str) -> None:
        raise WasmParseError(message)

    def begin_module(self, version: int) -> None:
        if version != 1:
            raise WasmParseError("it is not a core module")

    def begin_section(self, _: int, kind: int, size: int) -> None:
        self.spans.append((kind, Span(self.offset, self.offset + size)))

    def begin_custom_section(self, _: int, size: int, name: str) -> None:
        self.custom[name] = Span(self.offset, self.offset + size)

    def on_type(self, _: int, parameters: list[str], results: list[str]) -> None:
        self.types.append(Signature(tuple(parameters), tuple(results)))

    def on_import(self, _: int, module: str, name: str, kind: str, **details: int) -> None:
        self.imports[kind].append((module, name, details))
        self.signatures += [details["type_index"]] if kind == "func" else []

    def on_function(self, _: int, signature: int) -> None:
        self.signatures.append(signature)

    def on_memory(self, _: int, *limits: object, **more: object) -> None:
        self.limits.append((*limits, *more.values()))

    def on_export(self, _: int, name: str, kind: str, index: int) -> None:
        self.exports.append((name, kind, index))

    def begin_function_body(self, _: int, size: int) -> None:
        self.bodies.append(Span(self.offset, self.offset + size))

    def read_instructions(self, end: int) -> None:
        self.code_starts.append(self.offset)
        self.offset: int = end

    def on_data(self, *details: bytes, **_: object) -> None:
        self.segments.append(Span(self.offset - len(details[-1]), self.offset))

    def number(self) -> int:
        return int(self.read_leb128(max_bits=32))

    def entries(self) -> range:
        return range(self.number())

    def instructions(self, body: int) -> list[tuple[int, str, list[int]]]:
        """Return the offset, name and immediates of a body's instructions. Raises ValueError unless they fill it."""
        reader, end = BinaryReader(self.data, listing := _Listing()), self.bodies[body].end
        reader.offset = self.code_starts[body]
        try:
            reader.read_instructions(end)
        except WasmParseError as error:
            raise ValueError(error) from error
        if reader.offset != end:
            raise ValueError("the instructions do not end with the function")
        return listing.found


class _Listing:
    """Takes each instruction that the library decodes, with the offset at which it begins."""

    def __init__(self) -> None:
        self.offset, self.found = 0, list[tuple[int, str, list[int]]]()

    def on_opcode(self, opcode: object) -> None:
        self.found.append((self.offset, vars(opcode)["name"], []))

    def _immediates(self, *values: int) -> None:
        self.found[-1][2].extend(values)

    on_opcode_block_sig = on_opcode_index = on_opcode_uint32 = on_opcode_uint64 = _immediates
    on_opcode_uint32_uint32 = on_call_indirect_expr = _immediates

    def on_opcode_br_table(self, targets: list[int], default: int) -> None:
        self._immediates(*targets, default)

    def on_opcode_f32(self, value: float) -> None:
        self._immediates(int(repr(value) != "0.0"))

    on_opcode_f64 = on_opcode_f32

    def on_opcode_v128(self, value: bytes) -> None:
        self._immediates(int(any(value)))
