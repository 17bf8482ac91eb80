"""The engine on llvmlite, which needs no system compiler. It adds function passes to already optimised IR."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import llvmlite.binding as llvm

from passopt.catalogue import INSTCOMBINE, split_pipeline
from passopt.engines.features import extract_features
from passopt.engines.flow_graph import INTEGER_KIND
from passopt.engines.interface import (
    BITCODE_MAGIC,
    IN_LLVM,
    KEEP_USE_ORDER,
    CallSite,
    EngineInfo,
    LlvmError,
    Look,
    Measurement,
    Slice,
    Transform,
    ir_digest,
    measure_slice,
)
from passopt.engines.names import ModuleNames
from passopt.engines.observations import Observations, observe
from passopt.engines.origins import Origin
from passopt.engines.survey import (
    NAME,
    QUOTED,
    FunctionFacts,
    FunctionSummary,
    ModuleHeader,
    PrintedFunction,
    keywords,
    module_header,
    survey_module,
    symbol_name,
)
from passopt.engines.text_slices import text_slices, without_debug_info

_NO_LINKS = "llvmlite cannot work on the modules of a link"
_ADDERS = {
    "simplifycfg": "simplify_cfg",
    "jump-threading": "jump_threading",
    "lower-switch": "lower_switch",
    "break-crit-edges": "break_critical_edges",
    "tailcallelim": "tail_call_elimination",
    INSTCOMBINE: "instruction_combine",
    "aggressive-instcombine": "aggressive_instcombine",
    "reassociate": "reassociate",
    "sccp": "sccp",
    "adce": "aggressive_dce",
    "sink": "sinking",
    "sroa<preserve-cfg>": "sroa",
    "reg2mem": "register_to_memory",
    "memcpyopt": "mem_copy_opt",
    "dse": "dead_store_elimination",
    "loop-simplify": "loop_simplify",
    "loop(loop-rotate<header-duplication>)": "loop_rotate",
    "loop(loop-deletion)": "loop_deletion",
    "loop(loop-reduce)": "loop_strength_reduce",
}
_OPERAND_LABELS = {
    "constant_int": "integer",
    "function": "function",
    **dict.fromkeys(("global_alias", "global_ifunc", "global_variable"), "global"),
    **dict.fromkeys(("metadata_as_value", "inline_asm"), "other"),
}
# Each skips what is quoted, so that no name or string can pass for syntax. Only a callee has a bracket after its name.
_CALLEE = re.compile(rb"%s|%s(\(?)" % (QUOTED, NAME))
_SECTION = re.compile(rb'%s| section "([^"]*)"' % QUOTED)


class _EmbeddedModule:
    """ModuleFacts on llvmlite, of a module that it verifies.

    llvmlite has no call for module flags, sections, calling conventions or a value's uses, so those come from the text.
    """

    def __init__(self, module: llvm.ModuleRef) -> None:
        with IN_LLVM:
            module.verify()
            self._module, self._text = module, without_debug_info(str(module).encode())

    def triple(self) -> bytes:
        return str(self._module.triple).encode()

    def text(self) -> bytes:
        return self._text

    def flag(self, key: bytes) -> int | bytes | None:
        listed = self._text.partition(b"\n!llvm.module.flags = ")[2].partition(b"\n")[0]
        nodes = b"|".join(re.findall(rb"!\d+", listed))
        found = re.search(rb'\n(?:%s) = !\{i32 \d+, !"%s", (?:i\d+ (\d+)|!"([^"]*)")\}' % (nodes, key), self._text)
        return (int(found[1]) if found[1] else found[2]) if found else None

    def functions(self, printed: Sequence[PrintedFunction]) -> Iterator[FunctionFacts]:
        naming = b"\n".join(line for line in self._text.split(b"\n") if b"@" in line)
        taken = {name for name, called in _CALLEE.findall(naming) if not called}
        definitions = (function for function in self._module.functions if not function.is_declaration)
        for function, each in zip(definitions, printed, strict=True):
            yield FunctionFacts(
                linkage=function.linkage.value,
                section=b"".join(_SECTION.findall(each.signature)),
                is_interrupt_handler=any(word.endswith((b"_intrcc", b"_signalcc")) for word in keywords(each.prefix)),
                attributes=next(function.attributes, b""),  # those of its result and its parameters follow
                calls=Counter(symbol_name(name) for name, called in _CALLEE.findall(each.body) if called),
                address_taken=each.spelling in taken,
                has_assembly=b" asm " in each.body and _has_assembly(function),  # the first spares the walk
            )


def _has_assembly(function: llvm.ValueRef) -> bool:
    instructions = (each for block in function.blocks for each in block.instructions)
    calls = (each for each in instructions if each.opcode in ("call", "invoke", "callbr"))
    return any(operand.value_kind == llvm.ValueKind.inline_asm for each in calls for operand in each.operands)


class _EmbeddedSlice:
    """The SliceReader on llvmlite."""

    def __init__(self, module: llvm.ModuleRef, function: llvm.ValueRef, machine: llvm.TargetMachine) -> None:
        self._module, self._function, self._machine = module, function, machine

    def ir(self) -> bytes:
        return str(self._module).encode()

    def bitcode(self) -> bytes:
        return bytes(self._module.as_bitcode())

    def assembly(self) -> bytes:
        return str(self._machine.emit_assembly(self._module)).encode()

    def arguments(self) -> list[llvm.ValueRef]:
        return list(self._function.arguments)

    def blocks(self) -> dict[llvm.ValueRef, list[llvm.ValueRef]]:
        return {block: list(block.instructions) for block in self._function.blocks}

    def opcode(self, instruction: llvm.ValueRef) -> str:
        return str(instruction.opcode)

    def operands(self, instruction: llvm.ValueRef) -> list[llvm.ValueRef]:
        return list(instruction.operands)

    def successors(self, terminator: llvm.ValueRef) -> list[llvm.ValueRef]:
        blocks = [each for each in terminator.operands if each.value_kind == llvm.ValueKind.basic_block]
        return blocks[::-1] if terminator.opcode == "br" else blocks  # a branch stores its targets last to first

    def incoming(self, phi: llvm.ValueRef) -> list[llvm.ValueRef]:
        return list(phi.incoming_blocks)

    def label(self, operand: llvm.ValueRef) -> str:
        return _OPERAND_LABELS.get(operand.value_kind.name, "constant")

    def type(self, value: llvm.ValueRef) -> tuple[int, int]:
        kind = int((of_value := value.type).type_kind)
        return kind, of_value.type_width if kind == INTEGER_KIND else 0

    def text(self, value: llvm.ValueRef) -> bytes:
        return str(value).encode()


class EmbeddedEngine:
    """The Engine on llvmlite."""

    def __init__(self) -> None:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        self._machines: dict[tuple[str, bool], llvm.TargetMachine] = {}

    def info(self) -> EngineInfo:
        version = ".".join(map(str, llvm.llvm_version_info))
        return EngineInfo("llvmlite", version, frozenset(_ADDERS), substitutes={}, runs_modules=False)

    @contextmanager
    def _parse(self, ir: bytes) -> Iterator[llvm.ModuleRef]:
        # A context only grows, so each job has its own.
        with llvm.create_context() as context:
            try:
                with IN_LLVM:
                    if ir.startswith(BITCODE_MAGIC):
                        module = llvm.parse_bitcode(ir, context)
                    else:
                        module = llvm.parse_assembly(ir.decode(errors="replace"), context)
                with module:
                    yield module
            except RuntimeError as error:
                raise LlvmError(re.sub(r"^LLVM [\w ]+ error\n(<string>:?)?", "", str(error))) from error

    def _machine(self, module: llvm.ModuleRef, ir: bytes) -> llvm.TargetMachine:
        key = (module.triple, b"PIC Level" in ir)
        if key not in self._machines:
            # llvmlite's own default code model is meant for a JIT.
            self._machines[key] = llvm.Target.from_triple(module.triple).create_target_machine(
                reloc="pic" if key[1] else "static", codemodel="default"
            )
        return self._machines[key]

    def _run(self, function: llvm.ValueRef, passes: str, machine: llvm.TargetMachine) -> None:
        if not passes:
            return
        with llvm.create_new_function_pass_manager() as manager, llvm.create_pipeline_tuning_options() as tuning:
            for name in split_pipeline(passes):
                if name not in _ADDERS:
                    raise LlvmError(f"llvmlite has no pass {name!r}")
                getattr(manager, f"add_{_ADDERS[name]}_pass")()
            with llvm.create_pass_builder(machine, tuning) as builder, IN_LLVM:  # a builder serves one run
                manager.run(function, builder)

    def configure(self, backend: list[str]) -> None:
        for option in backend:
            llvm.set_option("passopt", option)
        self._machines.clear()  # they have read the old values

    def read(self, ir: bytes) -> ModuleHeader:
        with self._parse(ir) as module:
            return module_header(_EmbeddedModule(module))

    def survey(self, bitcode: bytes) -> list[FunctionSummary]:
        with self._parse(bitcode) as module:
            return survey_module(_EmbeddedModule(module))

    def names(self, bitcode: bytes) -> ModuleNames:
        raise LlvmError(_NO_LINKS)

    def for_merging(self, bitcode: bytes, renamed: dict[str, str]) -> bytes:
        raise LlvmError(_NO_LINKS)

    def joined(self, bitcode: bytes, others: list[bytes], hidden: frozenset[str], keep_debug_info: bool) -> bytes:
        raise LlvmError(_NO_LINKS)

    def origins(self, bitcode: bytes) -> list[Origin]:
        raise LlvmError(_NO_LINKS)

    def transform(self, bitcode: bytes, transform: Transform) -> bytes:
        if transform.pipeline:
            raise LlvmError("llvmlite cannot run a module pipeline")
        with self._parse(bitcode) as module:
            machine = self._machine(module, str(module).encode())
            for function in list(module.functions):
                if not function.is_declaration and function.name not in transform.frozen:
                    self._run(function, transform.functions.get(function.name, transform.default), machine)
            module.verify()
            llvm.set_option("passopt", KEEP_USE_ORDER)
            bitcode = bytes(module.as_bitcode())
            llvm.set_option("passopt", f"{KEEP_USE_ORDER}=false")
            return bitcode

    def slices(self, bitcode: bytes, names: list[str]) -> list[Slice]:
        with self._parse(bitcode) as parsed:
            found = text_slices(_EmbeddedModule(parsed).text(), names)
        return [Slice(name, module, extract_features(function)) for name, function, module in found]

    def call_sites(self, bitcode: bytes) -> list[CallSite]:
        return []

    def look(self, bitcode: bytes, passes: str, known: list[bytes]) -> Look:
        with self._parse(bitcode) as module:
            function = next(function for function in module.functions if not function.is_declaration)
            self._run(function, passes, self._machine(module, bitcode))
            with IN_LLVM:
                digest = ir_digest(text := str(function).encode())
                return Look(digest) if digest in known else Look(digest, module.as_bitcode(), extract_features(text))

    def attempt(
        self,
        bitcode: bytes,
        name: str,
        passes: str,
        known: list[bytes],
        own_backend: list[str] | None,
        attributes: dict[str, str],
    ) -> Measurement:
        with self._parse(bitcode) as module:
            function = next(function for function in module.functions if not function.is_declaration)
            machine = self._machine(module, bitcode)
            self._run(function, passes, machine)
            with IN_LLVM:
                text = str(function).encode()
            digest = ir_digest(text)
            if digest in known:
                return Measurement(digest)
            with IN_LLVM:
                module.verify()
                compiled = machine.emit_object(module)
        size, code, _ = measure_slice(compiled)
        return Measurement(digest, size, code, features=extract_features(text), content=compiled)

    def observe(self, bitcode: bytes, passes: str, kinds: list[str]) -> Observations:
        with self._parse(bitcode) as module:
            function = next(function for function in module.functions if not function.is_declaration)
            machine = self._machine(module, bitcode)
            self._run(function, passes, machine)
            return observe(_EmbeddedSlice(module, function, machine), kinds)
