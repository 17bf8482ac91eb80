"""A module in a context of its own, over LLVM's C API."""

import ctypes
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint, c_void_p, string_at

from passopt.engines import c_api
from passopt.engines.flow_graph import INTEGER_KIND, OPCODES
from passopt.engines.interface import BITCODE_MAGIC, IN_LLVM, LlvmError
from passopt.engines.survey import CONTEXT_INTRINSIC, FunctionFacts, PrintedFunction, symbol_name

_FRAME_REPORT = re.compile(r"stack frame size \((\d+)\)")

_RESET_OPTIONS = "_ZN4llvm2cl25ResetAllOptionOccurrencesEv"  # the C API cannot take an option back


def _chain(member: int | None, following: Callable[[int], int | None]) -> Iterator[int]:
    while member:
        yield member
        member = following(member)


class Llvm:
    """A loaded libLLVM, with the target machines that it has made."""

    def __init__(self, path: str) -> None:
        self.api = c_api.load(path)
        self.pass_options = self.api.LLVMCreatePassBuilderOptions()
        self.diagnostics: list[tuple[int, str]] = []
        # Without a handler, an error in a back end ends the process.
        self._handler = c_api.DiagnosticHandler(self._note)
        self._machines: dict[tuple[bytes, bool], int] = {}
        self._configured: list[str] = []

    def _note(self, diagnostic: int, _: int) -> None:
        text = self.take(self.api.LLVMGetDiagInfoDescription(diagnostic))
        self.diagnostics.append((self.api.LLVMGetDiagInfoSeverity(diagnostic), text.decode(errors="replace")))

    def raise_reported_error(self) -> None:
        """Raise LlvmError if a pass or a back end has reported an error, which LLVM does not tell its caller."""
        for severity, text in self.diagnostics:
            if severity == c_api.SEVERITY_ERROR:
                raise LlvmError(text)

    def configure(self, options: list[str]) -> None:
        self._configured = options
        self._set(options)
        self._machines.clear()  # they have read the old values

    @contextmanager
    def options(self, options: Sequence[str], alone: bool = False) -> Iterator[None]:
        """Set options of passes for a while. If `alone`, those that were configured do not hold meanwhile."""
        if alone:
            getattr(self.api, _RESET_OPTIONS)()
        if options:
            self._set(options)
        try:
            yield
        finally:
            if options or alone:
                getattr(self.api, _RESET_OPTIONS)()
                self._set(self._configured)

    def _set(self, options: Sequence[str]) -> None:
        words = [b"passopt", *(option.encode() for option in options)]
        self.api.LLVMParseCommandLineOptions(len(words), (ctypes.c_char_p * len(words))(*words), b"")

    def take(self, message: int | c_void_p) -> bytes:
        """Return the text of a message that LLVM allocated, and free it."""
        text = string_at(message)
        self.api.LLVMDisposeMessage(message)
        return text

    def fail(self, message: c_void_p) -> LlvmError:
        return LlvmError(self.take(message).decode(errors="replace"))

    def machine(self, triple: bytes, position_independent: bool) -> int:
        """Return a target machine, which takes the CPU and its features from each function's attributes."""
        key = (triple, position_independent)
        if key not in self._machines:
            target, message = c_void_p(), c_void_p()
            if self.api.LLVMGetTargetFromTriple(triple, byref(target), byref(message)):
                raise self.fail(message)
            relocation = c_api.RELOCATION_PIC if position_independent else c_api.RELOCATION_STATIC
            self._machines[key] = self.api.LLVMCreateTargetMachine(
                target, triple, b"", b"", c_api.CODEGEN_DEFAULT, relocation, 0
            )
        return self._machines[key]

    @contextmanager
    def parse(self, ir: bytes) -> Iterator["Module"]:
        api = self.api
        self.diagnostics.clear()
        context = api.LLVMContextCreate()
        try:
            api.LLVMContextSetDiagnosticHandler(context, self._handler, None)
            # Without local names, equal functions print alike. The text parser needs them.
            api.LLVMContextSetDiscardValueNames(context, ir.startswith(BITCODE_MAGIC))
            yield self.parse_in(context, ir)
        finally:
            with IN_LLVM:
                api.LLVMContextDispose(context)

    def parse_in(self, context: int, ir: bytes) -> "Module":
        """Return a module that lasts as long as `context`."""
        module, message = c_void_p(), c_void_p()
        with IN_LLVM:
            buffer = self.api.LLVMCreateMemoryBufferWithMemoryRangeCopy(ir, len(ir), b"input")
            failed = self.api.LLVMParseIRInContext(context, buffer, byref(module), byref(message))
        if failed:
            raise self.fail(message)
        return Module(self, module)


class Module:
    """A parsed module, whose values are addresses. It answers the questions of ModuleFacts by the C API."""

    def __init__(self, llvm: Llvm, handle: c_void_p) -> None:
        self.llvm, self.handle = llvm, handle
        self.api: ctypes.CDLL = llvm.api

    @contextmanager
    def clone(self) -> Iterator["Module"]:
        with IN_LLVM:
            handle = self.api.LLVMCloneModule(self.handle)
        yield Module(self.llvm, handle)
        self.api.LLVMDisposeModule(handle)

    def members(self, kind: str) -> list[int]:
        """Return every `Function`, `Global`, `GlobalAlias` or `GlobalIFunc`."""
        first = getattr(self.api, f"LLVMGetFirst{kind}")(self.handle)
        return list(_chain(first, getattr(self.api, f"LLVMGetNext{kind}")))

    def definitions(self, kind: str = "Function") -> list[int]:
        return [member for member in self.members(kind) if not self.api.LLVMIsDeclaration(member)]

    def name(self, value: int) -> str:
        return str((self.api.LLVMGetValueName2(value, byref(c_size_t())) or b"").decode(errors="replace"))

    def clear_flag(self, flag: bytes) -> None:
        """Give a module flag the value 0, if the module has it."""
        api = self.api
        nodes = (c_void_p * api.LLVMGetNamedMetadataNumOperands(self.handle, b"llvm.module.flags"))()
        api.LLVMGetNamedMetadataOperands(self.handle, b"llvm.module.flags", nodes)
        zero = api.LLVMConstNull(api.LLVMInt32TypeInContext(api.LLVMGetModuleContext(self.handle)))
        for node in nodes:
            if b'!"%b", ' % flag in self.text(node):
                api.LLVMReplaceMDNodeOperandWith(node, 2, api.LLVMValueAsMetadata(zero))

    @contextmanager
    def attribute(self, function: int, name: bytes) -> Iterator[None]:
        """Give `function` an attribute for a while. The function must outlive the block."""
        added = self.add_attribute(function, name)
        yield
        if added:
            self.remove_attribute(function, name)

    @contextmanager
    def renamed(self, names: Collection[str]) -> Iterator[None]:
        """Give the functions of these names other ones for a while."""
        others = {name: f"{name}.passopt" for name in names}
        self._rename(others)
        yield
        self._rename({other: name for name, other in others.items()})

    def _rename(self, names: Mapping[str, str]) -> None:
        for function in self.definitions() if names else ():
            if name := names.get(self.name(function), "").encode():
                self.api.LLVMSetValueName2(function, name, len(name))

    def has_attribute(self, function: int, name: bytes) -> bool:
        if kind := self.api.LLVMGetEnumAttributeKindForName(name, len(name)):
            return bool(self.api.LLVMGetEnumAttributeAtIndex(function, c_api.FUNCTION_INDEX, kind))
        return bool(self.api.LLVMGetStringAttributeAtIndex(function, c_api.FUNCTION_INDEX, name, len(name)))

    def _new_attribute(self, name: bytes, value: bytes) -> int:
        api, context = self.api, self.api.LLVMGetModuleContext(self.handle)
        if kind := api.LLVMGetEnumAttributeKindForName(name, len(name)):
            return int(api.LLVMCreateEnumAttribute(context, kind, 0))
        return int(api.LLVMCreateStringAttribute(context, name, len(name), value, len(value)))

    def add_attribute(self, function: int, name: bytes, value: bytes = b"") -> bool:
        """Give `function` an attribute, and return whether it lacked it before."""
        present = self.has_attribute(function, name)
        self.api.LLVMAddAttributeAtIndex(function, c_api.FUNCTION_INDEX, self._new_attribute(name, value))
        return not present

    def add_missing(self, function: int, attributes: Mapping[str, str]) -> None:
        """Give `function` those of these string attributes that it has no value for."""
        for name, value in attributes.items():
            if not self.has_attribute(function, name.encode()):
                self.add_attribute(function, name.encode(), value.encode())

    def remove_attribute(self, function: int, name: bytes) -> None:
        if kind := self.api.LLVMGetEnumAttributeKindForName(name, len(name)):
            self.api.LLVMRemoveEnumAttributeAtIndex(function, c_api.FUNCTION_INDEX, kind)
        else:
            self.api.LLVMRemoveStringAttributeAtIndex(function, c_api.FUNCTION_INDEX, name, len(name))

    def call_has(self, call: int, name: bytes) -> bool:
        kind = self.api.LLVMGetEnumAttributeKindForName(name, len(name))
        return bool(self.api.LLVMGetCallSiteEnumAttribute(call, c_api.FUNCTION_INDEX, kind))

    def mark_call(self, call: int, name: bytes, value: bytes = b"") -> None:
        self.api.LLVMAddCallSiteAttribute(call, c_api.FUNCTION_INDEX, self._new_attribute(name, value))

    def direct_calls(self, callees: Container[str] | None = None) -> Iterator[tuple[int, str, str]]:
        """Yield each direct call of the defined `callees`, or of any defined function, with its caller and callee."""
        for callee in self.definitions():
            if callees is None or self.name(callee) in callees:
                for call in filter(None, self._users(callee)):
                    yield call, self.name(self._function_of(call)), self.name(callee)

    def _users(self, callee: int) -> Iterator[int | None]:
        """Yield the call for each use of a function as a callee, and None for each other use."""
        api = self.api
        for use in _chain(api.LLVMGetFirstUse(callee), api.LLVMGetNextUse):
            is_call = api.LLVMGetInstructionOpcode(user := api.LLVMGetUser(use)) in (c_api.CALL, c_api.INVOKE)
            # A call's last operand is its callee.
            yield user if is_call and use == api.LLVMGetOperandUse(user, api.LLVMGetNumOperands(user) - 1) else None

    def _function_of(self, instruction: int) -> int:
        return int(self.api.LLVMGetBasicBlockParent(self.api.LLVMGetInstructionParent(instruction)))

    def instructions(self, function: int) -> Iterator[int]:
        api = self.api
        for block in _chain(api.LLVMGetFirstBasicBlock(function), api.LLVMGetNextBasicBlock):
            yield from _chain(api.LLVMGetFirstInstruction(block), api.LLVMGetNextInstruction)

    def _machine(self) -> int:
        return self.llvm.machine(self.triple(), self.flag(b"PIC Level") is not None)

    def run(self, pipeline: str, function: int | None = None) -> None:
        """Run a pipeline on the module, or on one function of it."""
        if not pipeline:
            return
        call = self.api.LLVMRunPassesOnFunction if function else self.api.LLVMRunPasses
        with IN_LLVM:
            error = call(function or self.handle, pipeline.encode(), self._machine(), self.llvm.pass_options)
        if error:
            message = self.api.LLVMGetErrorMessage(error)
            text = string_at(message).decode(errors="replace")
            self.api.LLVMDisposeErrorMessage(message)
            raise LlvmError(text)
        self.llvm.raise_reported_error()

    def verify(self) -> None:
        message = c_void_p()
        with IN_LLVM:
            broken = self.api.LLVMVerifyModule(self.handle, c_api.RETURN_STATUS, byref(message))
        error = self.llvm.fail(message)
        if broken:
            raise error

    def text(self, value: int | None = None) -> bytes:
        with IN_LLVM:
            printed = self.api.LLVMPrintValueToString(value) if value else self.api.LLVMPrintModuleToString(self.handle)
        return self.llvm.take(printed)

    def bitcode(self) -> bytes:
        with IN_LLVM:
            buffer = self.api.LLVMWriteBitcodeToMemoryBuffer(self.handle)
        return self._take_buffer(buffer)

    def _take_buffer(self, buffer: int | c_void_p) -> bytes:
        content = string_at(self.api.LLVMGetBufferStart(buffer), self.api.LLVMGetBufferSize(buffer))
        self.api.LLVMDisposeMemoryBuffer(buffer)
        return content

    def emit(self, file_type: int, machine: int | None = None) -> bytes:
        """Run the code generator of `machine` or the usual one, and return the object or the assembly."""
        buffer, message = c_void_p(), c_void_p()
        with IN_LLVM:
            failed = self.api.LLVMTargetMachineEmitToMemoryBuffer(
                machine or self._machine(), self.handle, file_type, byref(message), byref(buffer)
            )
        if failed:
            raise self.llvm.fail(message)
        content = self._take_buffer(buffer)
        self.llvm.raise_reported_error()
        return content

    def compile(self, function: int) -> tuple[bytes, int]:
        """Return the module's object, and the bytes of the stack frame of `function`."""
        # The C API has no stack usage report, but this warning gives the number.
        self.add_attribute(function, b"warn-stack-size", b"0")
        content = self.emit(c_api.OBJECT_FILE)
        frames = [int(found[1]) for _, text in self.llvm.diagnostics if (found := _FRAME_REPORT.search(text))]
        return content, max(frames, default=0)

    def triple(self) -> bytes:
        return bytes(self.api.LLVMGetTarget(self.handle))

    def flag(self, key: bytes) -> int | bytes | None:
        api = self.api
        if not (metadata := api.LLVMGetModuleFlag(self.handle, key, len(key))):
            return None
        value = api.LLVMMetadataAsValue(api.LLVMGetModuleContext(self.handle), metadata)
        if api.LLVMIsAValueAsMetadata(value) and (number := api.LLVMIsAConstantInt(api.LLVMGetOperand(value, 0))):
            return int(api.LLVMConstIntGetZExtValue(number))
        start = api.LLVMGetMDString(value, byref(length := c_uint()))
        return string_at(start, length.value) if start else None

    def functions(self, printed: Sequence[PrintedFunction]) -> Iterator[FunctionFacts]:
        api, definitions, spelt = self.api, self.definitions(), dict[bytes, bytes]()
        # A function with no name goes by the number that it is printed with.
        names = {function: symbol_name(each.spelling) for function, each in zip(definitions, printed, strict=True)}
        calls, taken = self._uses(names)
        for function, each in zip(definitions, printed, strict=True):
            attributes = (c_void_p * api.LLVMGetAttributeCountAtIndex(function, c_api.FUNCTION_INDEX))()
            api.LLVMGetAttributesAtIndex(function, c_api.FUNCTION_INDEX, attributes)
            if (key := bytes(attributes)) not in spelt:
                spelt[key] = self._spelling(function, attributes[:])
            yield FunctionFacts(
                linkage=api.LLVMGetLinkage(function),
                section=api.LLVMGetSection(function) or b"",
                is_interrupt_handler=api.LLVMGetFunctionCallConv(function) in c_api.INTERRUPT_CONVENTIONS,
                attributes=spelt[key],
                calls=calls[function],
                address_taken=function in taken,
                has_assembly=b" asm " in each.body and self._has_assembly(function),  # the first spares the walk
            )

    def _uses(self, names: Mapping[int, str]) -> tuple[dict[int, Counter[str]], set[int]]:
        """Return each function's direct calls, and the functions that have any other use."""
        calls, taken = defaultdict[int, Counter[str]](Counter), set()
        for callee in self.members("Function") + self.members("GlobalAlias") + self.members("GlobalIFunc"):
            name = names.get(callee) or self.name(callee)
            if name.startswith("llvm.") and not CONTEXT_INTRINSIC.match(name):
                continue
            for call in self._users(callee):
                if call:
                    calls[self._function_of(call)][name] += 1
                else:
                    taken.add(callee)
        return calls, taken

    def _has_assembly(self, function: int) -> bool:
        api = self.api
        return any(
            api.LLVMIsAInlineAsm(api.LLVMGetCalledValue(instruction))
            for instruction in self.instructions(function)
            if api.LLVMGetInstructionOpcode(instruction) in (c_api.CALL, c_api.INVOKE, c_api.CALL_BRANCH)
        )

    def _spelling(self, function: int, attributes: Sequence[int]) -> bytes:
        """Return `attributes` as LLVM spells them. The C API can print only a module that holds them."""
        api = self.api
        holder = Module(self.llvm, api.LLVMModuleCreateWithNameInContext(b"", api.LLVMGetModuleContext(self.handle)))
        declaration = api.LLVMAddFunction(holder.handle, b"", api.LLVMGlobalGetValueType(function))
        for attribute in attributes:
            api.LLVMAddAttributeAtIndex(declaration, c_api.FUNCTION_INDEX, attribute)
        text = holder.text()
        api.LLVMDisposeModule(holder.handle)
        return text.partition(b"\nattributes #0 = { ")[2].removesuffix(b" }\n")


class ModuleSlice:
    """The SliceReader of a module that defines one function. A block has the same address as a value."""

    def __init__(self, module: Module) -> None:
        self._module, self._api, self._function = module, module.api, module.definitions()[0]

    def ir(self) -> bytes:
        return self._module.text()

    def bitcode(self) -> bytes:
        return self._module.bitcode()

    def assembly(self) -> bytes:
        return self._module.emit(c_api.ASSEMBLY_FILE)

    def arguments(self) -> Iterator[int]:
        return _chain(self._api.LLVMGetFirstParam(self._function), self._api.LLVMGetNextParam)

    def blocks(self) -> dict[int, list[int]]:
        api = self._api
        return {
            block: list(_chain(api.LLVMGetFirstInstruction(block), api.LLVMGetNextInstruction))
            for block in _chain(api.LLVMGetFirstBasicBlock(self._function), api.LLVMGetNextBasicBlock)
        }

    def opcode(self, instruction: int) -> str:
        number: int = self._api.LLVMGetInstructionOpcode(instruction)
        return OPCODES[number] if number < len(OPCODES) else "other"

    def operands(self, instruction: int) -> list[int]:
        return [self._api.LLVMGetOperand(instruction, at) for at in range(self._api.LLVMGetNumOperands(instruction))]

    def successors(self, terminator: int) -> list[int]:
        return [self._api.LLVMGetSuccessor(terminator, at) for at in range(self._api.LLVMGetNumSuccessors(terminator))]

    def incoming(self, phi: int) -> list[int]:
        return [self._api.LLVMGetIncomingBlock(phi, at) for at in range(self._api.LLVMGetNumOperands(phi))]

    def label(self, operand: int) -> str:
        classes = {"ConstantInt": "integer", "Function": "function", "GlobalValue": "global", "Constant": "constant"}
        return next((classes[name] for name in classes if getattr(self._api, f"LLVMIsA{name}")(operand)), "other")

    def type(self, value: int) -> tuple[int, int]:
        kind = self._api.LLVMGetTypeKind(of_value := self._api.LLVMTypeOf(value))
        return kind, self._api.LLVMGetIntTypeWidth(of_value) if kind == INTEGER_KIND else 0

    def text(self, value: int) -> bytes:
        return self._module.text(value)
