"""The engine on the shared library of the user's own LLVM: every pass, every target."""

import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from ctypes import byref, c_uint
from functools import cached_property

from msgspec.structs import replace

from passopt import catalogue
from passopt.engines import c_api
from passopt.engines.call_sites import ADVISOR, call_sites
from passopt.engines.features import extract_features
from passopt.engines.interface import (
    KEEP_USE_ORDER,
    CallSite,
    EngineInfo,
    LlvmError,
    Look,
    Measurement,
    Sites,
    Slice,
    Transform,
    ir_digest,
    measure_slice,
)
from passopt.engines.llvm_module import Llvm, Module, ModuleSlice
from passopt.engines.names import ModuleNames, make_static, module_names, rename_statics
from passopt.engines.observations import Observations, observe
from passopt.engines.origins import Origin, origins_in
from passopt.engines.survey import FunctionSummary, ModuleHeader, module_header, survey_module

_UNDISCARDABLE = {c_api.LINK_ONCE_ODR: c_api.WEAK_ODR, c_api.LINK_ONCE_ANY: c_api.WEAK_ANY}
# As weak_odr, a function can still be inlined, but passes tell its callers nothing new about its result.
_KEPT = {**_UNDISCARDABLE, c_api.INTERNAL: c_api.WEAK_ODR}
_LOCAL = (c_api.INTERNAL, c_api.PRIVATE)
_LARGEST_FOLDABLE_CONSTANT = 2048  # bytes; a larger table would be parsed again by every try
_NOT_A_LIBRARY_CALL = re.compile(r"$|[.$]|GCC_except_table|OUTLINED_FUNCTION|DW\.ref\.")
_MEMCMP_EXPANSION = "mergeicmps,expand-memcmp"
_COMPARISON = f"""
target triple = "{platform.machine()}-linux-gnu"
declare i32 @memcmp(ptr, ptr, i64)
define i1 @equal(ptr %a, ptr %b) {{
  %order = call i32 @memcmp(ptr %a, ptr %b, i64 3)
  %equal = icmp eq i32 %order, 0
  ret i1 %equal
}}
""".encode()


class LibLlvmEngine:
    """The Engine on a libLLVM, which it calls through the C API."""

    def __init__(self, library: str) -> None:
        self._llvm = Llvm(library)
        self._api = self._llvm.api

    def info(self) -> EngineInfo:
        version = c_uint(), c_uint(), c_uint()
        self._api.LLVMGetVersion(*map(byref, version))
        substitutes = catalogue.substitutes(lambda name: self._accepts(f"function({name})") or self._accepts(name))
        return EngineInfo(
            name="libllvm",
            llvm_version=".".join(str(part.value) for part in version),
            passes=frozenset(
                name for name in catalogue.FUNCTION_PASSES + catalogue.SPEED_PASSES if substitutes.get(name, name)
            ),
            substitutes=substitutes,
            runs_modules=True,
            last_passes=self._last_passes,
        )

    def _accepts(self, pipeline: str) -> bool:
        with self._llvm.parse(b"") as empty:
            error = self._api.LLVMRunPasses(empty.handle, pipeline.encode(), None, self._llvm.pass_options)
        if error:
            self._api.LLVMDisposeErrorMessage(self._api.LLVMGetErrorMessage(error))
        return not error

    @cached_property
    def _last_passes(self) -> str:
        """The passes that end every function's list, where this LLVM's code generator no longer runs them itself."""
        with self._llvm.parse(_COMPARISON) as probe:
            probe.run("default<O2>")
            return "" if b"call " in probe.text(probe.definitions()[0]) else f",{_MEMCMP_EXPANSION}"

    def configure(self, backend: list[str]) -> None:
        self._llvm.configure(backend)

    def read(self, ir: bytes) -> ModuleHeader:
        with self._llvm.parse(ir) as module:
            module.verify()
            return module_header(module)

    def survey(self, bitcode: bytes) -> list[FunctionSummary]:
        with self._llvm.parse(bitcode) as module:
            self._api.LLVMStripModuleDebugInfo(module.handle)
            return survey_module(module)

    def names(self, bitcode: bytes) -> ModuleNames:
        with self._llvm.parse(bitcode) as module:
            self._api.LLVMStripModuleDebugInfo(module.handle)
            return module_names(module)

    def for_merging(self, bitcode: bytes, renamed: dict[str, str]) -> bytes:
        with self._llvm.parse(bitcode) as module:
            rename_statics(module, renamed)
            module.clear_flag(b"EnableSplitLTOUnit")  # modules must agree on it, and only full LTO's has it set
            with self._llvm.options([KEEP_USE_ORDER]):
                return module.bitcode()

    def joined(self, bitcode: bytes, others: list[bytes], hidden: frozenset[str], keep_debug_info: bool) -> bytes:
        with self._llvm.parse(bitcode) as module:
            for other in others:
                added = self._llvm.parse_in(self._api.LLVMGetModuleContext(module.handle), other)
                self._api.LLVMLinkModules2(module.handle, added.handle)
                self._llvm.raise_reported_error()
            if not keep_debug_info:
                self._api.LLVMStripModuleDebugInfo(module.handle)
            if hidden:
                make_static(module, hidden)
                module.run("globaldce")
            module.verify()
            with self._llvm.options([KEEP_USE_ORDER]):
                return module.bitcode()

    def origins(self, bitcode: bytes) -> list[Origin]:
        with self._llvm.parse(bitcode) as module:
            return list(origins_in(module))

    def transform(self, bitcode: bytes, transform: Transform) -> bytes:
        if transform.profile:
            with open(os.memfd_create("profile"), "wb") as file:
                file.write(transform.profile)
                file.flush()
                options = (*transform.options, f"-pgo-test-profile-file=/proc/self/fd/{file.fileno()}")
                return self.transform(bitcode, replace(transform, options=options, profile=b""))
        with self._llvm.parse(bitcode) as module:
            groups = defaultdict(list)
            for function in module.definitions():
                name = module.name(function)
                if name in transform.not_outlined:
                    module.add_attribute(function, b"nooutline")
                module.add_missing(function, transform.attributes.get(name, {}))
                if name not in transform.frozen:
                    passes = transform.functions.get(name, transform.default)
                    groups[passes, transform.function_options.get(name, ())].append(function)
            for (passes, options), functions in groups.items():
                with self._llvm.options(transform.options + options):
                    self._run_on_functions(module, passes, functions, transform.analyses)
            if transform.pipeline:
                self._mark_sites(module, transform.sites)
                alone = transform.backend is None  # whichever worker it came to
                hidden = module.renamed(transform.uncounted)  # counts go by name
                with self._constrained(module, transform), self._llvm.options(transform.options, alone), hidden:
                    module.run(transform.pipeline)
            module.verify()
            with self._llvm.options([KEEP_USE_ORDER]):
                return module.bitcode()

    def _run_on_functions(self, module: Module, passes: str, functions: list[int], analyses: str = "") -> None:
        passes = passes and passes + self._last_passes
        if hasattr(self._api, "LLVMRunPassesOnFunction") and not analyses:
            for function in functions:
                module.run(passes, function)
        elif passes:  # module analyses, and LLVM 19, need a run on the whole module. It skips what is marked optnone
            with ExitStack() as marks:
                for other in set(module.definitions()).difference(functions):
                    marks.enter_context(module.attribute(other, b"optnone"))
                module.run(f"{analyses},function({passes})".lstrip(","))

    def _mark_sites(self, module: Module, sites: Sites) -> None:
        for call, caller, callee in module.direct_calls(set().union(*sites.values())):
            if callee in sites.get(caller, ()) and not module.call_has(call, b"noinline"):
                module.mark_call(call, b"alwaysinline")

    @contextmanager
    def _constrained(self, module: Module, transform: Transform) -> Iterator[None]:
        """Mark what a module pipeline must and must not do. Passes replace functions, so marks come off by name."""
        api = self._api
        marks: dict[str, list[bytes]] = {}
        linkages: dict[str, int] = {}
        for function in module.definitions():
            name, wanted = module.name(function), []
            if decision := transform.inlining.get(name):
                wanted = [b"alwaysinline" if decision == "always" else b"noinline"]
            if name in transform.frozen:
                wanted = [b"optnone", b"noinline"]
            marks[name] = [key for key in wanted if module.add_attribute(function, key)]
        for member in module.definitions() + module.definitions("Global"):
            if (linkage := api.LLVMGetLinkage(member)) in _KEPT and module.name(member) in transform.keep:
                linkages[module.name(member)] = linkage
                api.LLVMSetLinkage(member, _KEPT[linkage])
        yield
        for function in module.members("Function"):
            for key in marks.get(module.name(function), ()):
                module.remove_attribute(function, key)
        for member in module.definitions() + module.definitions("Global"):
            if module.name(member) in linkages:
                api.LLVMSetLinkage(member, linkages[module.name(member)])

    def slices(self, bitcode: bytes, names: list[str]) -> list[Slice]:
        with self._llvm.parse(bitcode) as module:
            linkages = self._loosen(module)
            return list(self._bisect(module, [name for name in names if name in linkages], linkages))

    def _loosen(self, module: Module) -> dict[str, int]:
        """Cut every tie that would keep one function alive for another, and return the functions' old linkages."""
        api = self._api
        api.LLVMStripModuleDebugInfo(module.handle)
        api.LLVMSetModuleInlineAsm2(module.handle, b"", 0)
        api.LLVMSetSourceFileName(module.handle, b"", 0)
        for kind, target in (("GlobalAlias", api.LLVMAliasGetAliasee), ("GlobalIFunc", api.LLVMGetGlobalIFuncResolver)):
            for member in module.members(kind):
                api.LLVMReplaceAllUsesWith(member, target(member))
                api.LLVMSetLinkage(member, c_api.PRIVATE)
        layout = api.LLVMGetModuleDataLayout(module.handle)
        for variable in module.definitions("Global"):
            linkage = api.LLVMGetLinkage(variable)
            api.LLVMSetComdat(variable, None)
            if linkage == c_api.APPENDING:
                api.LLVMDeleteGlobal(variable)
            elif (
                not api.LLVMIsGlobalConstant(variable)
                or api.LLVMABISizeOfType(layout, api.LLVMGlobalGetValueType(variable)) > _LARGEST_FOLDABLE_CONSTANT
            ):
                api.LLVMSetLinkage(variable, c_api.AVAILABLE_EXTERNALLY)
            elif linkage not in _LOCAL:
                api.LLVMSetLinkage(variable, c_api.LINK_ONCE_ODR)
        linkages = {}
        for function in module.definitions():
            linkage = linkages[module.name(function)] = api.LLVMGetLinkage(function)
            api.LLVMSetComdat(function, None)
            api.LLVMSetLinkage(function, c_api.EXTERNAL if linkage in _LOCAL else _UNDISCARDABLE.get(linkage, linkage))
        return linkages

    def _bisect(self, module: Module, names: list[str], linkages: dict[str, int]) -> Iterator[Slice]:
        """Yield the slices of `names` by halving the module, which copies each function log n times and not n."""
        api, wanted = self._api, set(names)
        for function in module.definitions():
            if module.name(function) not in wanted:
                api.LLVMSetLinkage(function, c_api.AVAILABLE_EXTERNALLY)
        module.run("elim-avail-extern,globaldce")
        if len(names) > 1:
            with module.clone() as half:
                yield from self._bisect(half, names[: len(names) // 2], linkages)
            yield from self._bisect(module, names[len(names) // 2 :], linkages)
            return
        for function in module.definitions():
            api.LLVMSetLinkage(function, linkages[names[0]])
            for index, constant in enumerate(module.definitions("Global")):
                if api.LLVMGetLinkage(constant) == c_api.PRIVATE:  # numbered anew, so edits elsewhere don't show
                    label = b".constant%d" % index
                    api.LLVMSetValueName2(constant, label, len(label))
                api.LLVMSetLinkage(constant, c_api.AVAILABLE_EXTERNALLY)  # still folds, but takes no room
            yield Slice(names[0], module.bitcode(), extract_features(module.text(function)))

    def call_sites(self, bitcode: bytes) -> list[CallSite]:
        if not self._accepts(f"coro-cond({ADVISOR})"):  # that parses it, and runs it only on coroutines
            return []
        with self._llvm.parse(bitcode) as module:
            self._api.LLVMStripModuleDebugInfo(module.handle)
            return call_sites(module)

    def look(self, bitcode: bytes, passes: str, known: list[bytes]) -> Look:
        with self._llvm.parse(bitcode) as module:
            before = set(map(module.name, module.members("Function")))
            self._run_on_functions(module, passes, functions := module.definitions())
            if (digest := ir_digest(text := module.text(functions[0]))) in known:
                return Look(digest)
            names = map(module.name, module.members("Function"))
            declared = tuple(name for name in names if name not in before and not name.startswith("llvm."))
            with self._llvm.options([KEEP_USE_ORDER]):
                return Look(digest, module.bitcode(), extract_features(text), declared)

    def attempt(
        self,
        bitcode: bytes,
        name: str,
        passes: str,
        known: list[bytes],
        own_backend: list[str] | None,
        attributes: dict[str, str],
    ) -> Measurement:
        with self._llvm.parse(bitcode) as module:
            functions = module.definitions()
            if len(functions) != 1:
                raise LlvmError(f"the slice of {name} does not define one function")
            declared = {module.name(member) for member in module.members("Function") + module.members("Global")}
            self._run_on_functions(module, passes, functions)
            text = module.text(functions[0])
            digest = ir_digest(text)
            if digest in known:
                return Measurement(digest)
            module.add_missing(functions[0], attributes)
            module.verify()
            with nullcontext() if own_backend is None else self._llvm.options(own_backend, alone=True):
                content, frame = module.compile(functions[0])
        size, code, symbols = measure_slice(content)
        brought_in = sorted(symbol for symbol in symbols - declared if not _NOT_A_LIBRARY_CALL.match(symbol))
        return Measurement(digest, size, code, frame, extract_features(text), tuple(brought_in), content)

    def observe(self, bitcode: bytes, passes: str, kinds: list[str]) -> Observations:
        with self._llvm.parse(bitcode) as module:
            self._run_on_functions(module, passes, module.definitions())
            return observe(ModuleSlice(module), kinds)
