"""A module in a context of its own, over LLVM's C API."""

import ctypes
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p, string_at

from passopt.engines import c_api
from passopt.engines.interface import BITCODE_MAGIC, IN_LLVM, LlvmError, slice_sizes

_FRAME_REPORT = re.compile(r"stack frame size \((\d+)\)")

_RESET_OPTIONS = "_ZN4llvm2cl25ResetAllOptionOccurrencesEv"  # the C API cannot take an option back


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
        """A pass or a back end that reports one goes on, and its caller is told nothing."""
        for severity, text in self.diagnostics:
            if severity == c_api.SEVERITY_ERROR:
                raise LlvmError(text)

    def configure(self, options: list[str]) -> None:
        self._configured = options
        self._set(options)
        self._machines.clear()  # they have read the old values

    @contextmanager
    def options(self, options: Sequence[str]) -> Iterator[None]:
        """Set options of the IR passes for a while."""
        if options:
            self._set(options)
        try:
            yield
        finally:
            if options:
                getattr(self.api, _RESET_OPTIONS)()
                self._set(self._configured)

    def _set(self, options: Sequence[str]) -> None:
        words = [b"passopt", *(option.encode() for option in options)]
        self.api.LLVMParseCommandLineOptions(len(words), (ctypes.c_char_p * len(words))(*words), b"")

    def take(self, message: int | c_void_p) -> bytes:
        text = string_at(message)
        self.api.LLVMDisposeMessage(message)
        return text

    def fail(self, message: c_void_p) -> LlvmError:
        return LlvmError(self.take(message).decode(errors="replace"))

    def machine(self, triple: bytes, position_independent: bool) -> int:
        """The CPU and its features come from each function's attributes."""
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
            module, message = c_void_p(), c_void_p()
            with IN_LLVM:
                buffer = api.LLVMCreateMemoryBufferWithMemoryRangeCopy(ir, len(ir), b"input")
                failed = api.LLVMParseIRInContext(context, buffer, byref(module), byref(message))
            if failed:
                raise self.fail(message)
            yield Module(self, module)
        finally:
            with IN_LLVM:
                api.LLVMContextDispose(context)


class Module:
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
        """Every `Function`, `Global`, `GlobalAlias` or `GlobalIFunc`."""
        following = getattr(self.api, f"LLVMGetNext{kind}")
        found, member = [], getattr(self.api, f"LLVMGetFirst{kind}")(self.handle)
        while member:
            found.append(member)
            member = following(member)
        return found

    def definitions(self, kind: str = "Function") -> list[int]:
        return [member for member in self.members(kind) if not self.api.LLVMIsDeclaration(member)]

    def name(self, value: int) -> str:
        return str((self.api.LLVMGetValueName2(value, byref(c_size_t())) or b"").decode(errors="replace"))

    def has_flag(self, flag: bytes) -> bool:
        return bool(self.api.LLVMGetModuleFlag(self.handle, flag, len(flag)))

    @contextmanager
    def attribute(self, function: int, name: bytes, value: bytes = b"") -> Iterator[None]:
        """Give `function` an attribute for a while. The function must outlive the block."""
        added = self.add_attribute(function, name, value)
        yield
        if added:
            self.remove_attribute(function, name)

    def has_attribute(self, function: int, name: bytes) -> bool:
        if kind := self.api.LLVMGetEnumAttributeKindForName(name, len(name)):
            return bool(self.api.LLVMGetEnumAttributeAtIndex(function, c_api.FUNCTION_INDEX, kind))
        return bool(self.api.LLVMGetStringAttributeAtIndex(function, c_api.FUNCTION_INDEX, name, len(name)))

    def add_attribute(self, function: int, name: bytes, value: bytes = b"") -> bool:
        """False if it was there already."""
        api, present = self.api, self.has_attribute(function, name)
        context = api.LLVMGetModuleContext(self.handle)
        if kind := api.LLVMGetEnumAttributeKindForName(name, len(name)):
            attribute = api.LLVMCreateEnumAttribute(context, kind, 0)
        else:
            attribute = api.LLVMCreateStringAttribute(context, name, len(name), value, len(value))
        api.LLVMAddAttributeAtIndex(function, c_api.FUNCTION_INDEX, attribute)
        return not present

    def remove_attribute(self, function: int, name: bytes) -> None:
        if kind := self.api.LLVMGetEnumAttributeKindForName(name, len(name)):
            self.api.LLVMRemoveEnumAttributeAtIndex(function, c_api.FUNCTION_INDEX, kind)
        else:
            self.api.LLVMRemoveStringAttributeAtIndex(function, c_api.FUNCTION_INDEX, name, len(name))

    def _machine(self) -> int:
        return self.llvm.machine(self.api.LLVMGetTarget(self.handle), self.has_flag(b"PIC Level"))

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
        content = string_at(self.api.LLVMGetBufferStart(buffer), self.api.LLVMGetBufferSize(buffer))
        self.api.LLVMDisposeMemoryBuffer(buffer)
        return content

    def compile(self, function: int) -> tuple[int, int, int, set[str], bytes]:
        """Size, code bytes, the function's stack frame, the symbols of the object, and the object."""
        # The C API has no stack usage report, but this warning gives the number.
        self.add_attribute(function, b"warn-stack-size", b"0")
        api, buffer, message = self.api, c_void_p(), c_void_p()
        with IN_LLVM:
            failed = api.LLVMTargetMachineEmitToMemoryBuffer(
                self._machine(), self.handle, c_api.OBJECT_FILE, byref(message), byref(buffer)
            )
        if failed:
            raise self.llvm.fail(message)
        try:
            self.llvm.raise_reported_error()
            binary = api.LLVMCreateBinary(buffer, None, byref(message))
            if not binary:
                raise self.llvm.fail(message)
            size, code = slice_sizes(
                (api.LLVMGetSectionName(at) or b"", api.LLVMGetSectionSize(at)) for at in self._walk(binary, "Section")
            )
            symbols = {api.LLVMGetSymbolName(at).decode(errors="replace") for at in self._walk(binary, "Symbol")}
            api.LLVMDisposeBinary(binary)
            content = string_at(api.LLVMGetBufferStart(buffer), api.LLVMGetBufferSize(buffer))
        finally:
            api.LLVMDisposeMemoryBuffer(buffer)
        frames = [int(found[1]) for _, text in self.llvm.diagnostics if (found := _FRAME_REPORT.search(text))]
        return size, code, max(frames, default=0), symbols, content

    def _walk(self, binary: int, kind: str) -> Iterator[int]:
        at_end = getattr(self.api, f"LLVMObjectFileIs{kind}IteratorAtEnd")
        advance = getattr(self.api, f"LLVMMoveToNext{kind}")
        cursor = getattr(self.api, f"LLVMObjectFileCopy{kind}Iterator")(binary)
        while not at_end(binary, cursor):
            yield cursor
            advance(cursor)
        getattr(self.api, f"LLVMDispose{kind}Iterator")(cursor)
