"""The unit of a Rust program: the code that rustc generates for its link, whose cost is the linked image."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from passopt.checks.checker import Checker
from passopt.checks.machine.code import Code
from passopt.compiler.unit import Unit
from passopt.engines.interface import KEEP_USE_ORDER, Transform
from passopt.engines.pool import EnginePool
from passopt.errors import PassoptError
from passopt.launcher.cargo.linking import CodegenUnit, Rehearsal, RustJudge, SymbolImage
from passopt.launcher.cargo.rustc_call import RustcCall
from passopt.launcher.cargo.toolchain import RustCodeGenerator, RustToolchain
from passopt.launcher.links.image import original_name
from passopt.launcher.results import NotForSize
from passopt.objectives.size import SizeObjective
from passopt.objects.object_file import ObjectFile, read_object
from passopt.plans.admission import LOST_SETTING, same_code
from passopt.plans.call_graph import CallGraph
from passopt.search.options import SearchOptions

_RUSTS_OWN = re.compile(r"_R|_ZN.*17h[0-9a-f]{16}E|.*\.llvm\.\d+$")  # no other language can name these
_COPY = re.compile(r"(\.(llvm|specialized|\d+))+$")
_NO_SETTINGS = (".debug", ".rel", ".llvm", ".symtab", ".strtab", ".shstrtab", ".group")
_SIZE_ATTRIBUTES: dict[str, tuple[str, ...]] = {"-Os": ("optsize",), "-Oz": ("optsize", "minsize")}
_MARKING_ROUNDS = 8


@dataclass(frozen=True, kw_only=True)
class RustUnit(Unit):
    """A program's optimised IR, since rustc has run its own passes by the time that it saves any."""

    generator: RustCodeGenerator
    judge: RustJudge = field(compare=False)
    identity: bytes  # of all else that decides the image

    from_linker = True

    def inlinings(self) -> set[tuple[str, str]]:
        return set()  # `fixed` has the functions that hold excluded code

    @property
    def optimised_bitcode(self) -> bytes:
        return self.bitcode

    def generate(self, bitcode: bytes, backend: Sequence[str], more: Sequence[str] = ()) -> tuple[ObjectFile, bytes]:
        return self.generator.generate(bitcode, backend, more)

    def cost(self, built: ObjectFile) -> int | str:
        """Return the bytes of the image that `built` gives, or why that is not the same program."""
        verdict = self.judge.baseline.size if built is self.baseline else self.judge.verdict(built.content)
        return verdict if isinstance(verdict, int) else f"the smaller module did not link alike: {verdict}"


@dataclass(frozen=True)
class Program:
    """A program as rustc builds it, with all that is needed to search it."""

    call: RustcCall
    toolchain: RustToolchain
    rehearsal: Rehearsal
    image: SymbolImage
    library_names: Collection[str]  # the words of the standard library's files
    holders: frozenset[str]  # functions that have excluded code in them
    callees: frozenset[str]  # functions that excluded code calls
    identity: bytes

    @property
    def keeps_debug_info(self) -> bool:
        return self.call.options.get("strip", "none") == "none"


@dataclass(frozen=True)
class Choice:
    """The codegen units that one object of passopt's is to replace."""

    modules: Sequence[CodegenUnit]
    is_split: bool  # rustc has made the program's code in several
    fixed: frozenset[str]  # functions in them that must keep their code
    judge: RustJudge


def _settings(built: ObjectFile) -> dict[str, bytes]:
    """Return the sections that are not loaded but tell the linker something, such as the processor's attributes."""
    sections = (each for each in built.contents.sections if not (each.loaded or each.in_ram))
    return {each.name: built.contents.data(each) for each in sections if not each.name.startswith(_NO_SETTINGS)}


def _exports(built: ObjectFile) -> set[str]:
    return {name for name, symbol in built.defined.items() if symbol.binding == "global"}


def _null_plan(generator: RustCodeGenerator, module: CodegenUnit) -> ObjectFile | None:
    """Return rustc's own object with its stack frames, if `generator` writes the same code from rustc's IR."""
    ours = generator.generate(module.bitcode)[0]
    is_same = same_code(ours, module.object) and _settings(ours) == _settings(module.object)
    return read_object(module.object.content, ours.frames) if is_same else None


def _generator(
    program: Program, modules: Sequence[CodegenUnit], pool: EnginePool
) -> tuple[RustCodeGenerator, ObjectFile]:
    """Return the generator that gives rustc's code for every module, and the largest object. Raises PassoptError."""
    largest, *others = sorted(modules, key=lambda each: -each.object.size)
    named = program.call.options.get("relocation-model", "").replace("pie", "pic")
    usual = ("pic", "static")[:: 1 if program.image.file.contents.is_position_independent else -1]
    for generator in RustCodeGenerator.candidates(
        program.toolchain.compiler,
        pool.read(largest.bitcode),
        [function for each in program.rehearsal.units for function in pool.survey(each.bitcode)],
        [named] if named else usual,
        program.call.llvm_options,
    ):
        own = _null_plan(generator, largest)
        if own and all(pool.threads.map(partial(_null_plan, generator), others)):
            return generator, own
    raise PassoptError(LOST_SETTING)


def _kept_functions(program: Program, graphs: Sequence[CallGraph]) -> set[str]:
    """Return the functions that keep rustc's code: for exclusions, a linker script, or their crate's wish for speed."""
    kept = {*program.holders, *program.image.functions_placed_by_script}
    called, pending = set[str](), set(program.callees)
    while pending:  # a static function of one name may be in several modules
        called |= pending
        pending = {
            each
            for graph in graphs
            for name in pending & graph.functions.keys()
            for each in graph.functions[name].calls
        } - called
    for_speed = (
        name
        for graph in graphs
        for name, function in graph.functions.items()
        if "optsize" not in function.attributes and _COPY.sub("", name) not in program.library_names
    )
    wanted = set(map(original_name, kept | called))
    return {*for_speed, *(name for graph in graphs for name in graph.functions if original_name(name) in wanted)}


def choose_modules(program: Program, pool: EnginePool) -> Choice:
    """Return the part of the program to search. Raises NotForSize if there is none."""
    linked = program.image.file.defined.keys()
    # The linker takes only some members of an archive, and to take others could change the program.
    modules = [each for each in program.rehearsal.units if not each.is_member or linked & _exports(each.object)]
    graphs = [CallGraph(pool.survey(each.bitcode)) for each in modules]
    fixed = frozenset(_kept_functions(program, graphs))
    if is_split := len(modules) > 1:  # joining changes how modules call each other, so those with any stay rustc's
        modules = [each for each, graph in zip(modules, graphs, strict=True) if fixed.isdisjoint(graph.functions)]
        # One module's assembly would go on in the section and the mode that another's has left.
        with_assembly = [each for each in modules if pool.names(each.bitcode).has_module_assembly]
        modules = [each for each in modules if each not in with_assembly[1:]]
    if not any(each.object.functions for each in modules):
        raise NotForSize("each of its codegen units has excluded code, or code for speed")
    judge = RustJudge(program.rehearsal, program.image, modules)
    return Choice(modules, is_split, frozenset() if is_split else fixed, judge)


def make_unit(program: Program, choice: Choice, pool: EnginePool, scratch: Path) -> RustUnit:
    """Return the program's unit, once the null plan has given rustc's code. Raises PassoptError."""
    call, level, modules = program.call, str(program.call.level), choice.modules
    # The null plan needs the order of each value's uses. But where rustc reads its own bitcode back, as it does to
    # join codegen units, saving that order changes the code a little. So it is saved in a run of its own.
    ordered = Rehearsal(call, scratch / "ordered", f"-Cllvm-args={KEEP_USE_ORDER}").units
    generator, baseline = _generator(program, [each for each in ordered if not each.is_member], pool)
    is_exact = not choice.is_split and same_code(baseline, modules[0].object)
    names = [pool.names(each.bitcode) for each in modules]
    words = frozenset(word for each in names for word in each.assembly)
    own = {name for each in modules for name in _exports(each.object) if choice.is_split and _RUSTS_OWN.match(name)}
    hidden = frozenset(own and own - words - program.rehearsal.names_outside(modules))
    parts = [each.bitcode for each in (ordered[:1] if is_exact else modules)]
    bitcode = pool.joined(parts, hidden, program.keeps_debug_info)  # that is most of the standard library's IR
    if not is_exact:
        baseline = generator.generate(bitcode)[0]
        ours, theirs = Code(baseline), Code(modules[0].object)
        for name in sorted(choice.fixed & ours.symbols.keys() & theirs.symbols.keys()):
            if ours.content(name)[0] != theirs.content(name)[0]:
                raise PassoptError(f"{name} must keep its code, which needs codegen-units = 1")
    return RustUnit(
        call.crate,
        generator.compiler,
        (level, f"--target={generator.header.triple}", "-fPIC" if generator.relocation_model == "pic" else "-fno-pic"),
        bitcode,
        baseline,
        source_expansion=generator.expansion(level),
        fixed=choice.fixed,
        pinned=words & baseline.defined.keys(),
        linkable=program.image.native_symbols,
        never_returning=frozenset(name for each in names for name in each.never_returning),
        generator=generator,
        judge=choice.judge,
        identity=program.identity,
    )


def with_library_for_size(unit: RustUnit, pool: EnginePool, options: SearchOptions) -> RustUnit:
    """Return `unit` with the standard library's functions, which come built for speed, at the program's level.

    A repair can go back no further than the unit's own IR. So a function that fails a check gets a milder level.
    """
    objective = SizeObjective(unit, pool, options)
    functions = objective.source.functions
    names = {name for name in functions.keys() - objective.frozen if "optsize" not in functions[name].attributes}
    marks = dict.fromkeys(sorted(names), _SIZE_ATTRIBUTES[unit.flags[0]])
    checker = Checker(unit.baseline, objective.rules, pool.cache)
    for _ in range(_MARKING_ROUNDS if names else 0):
        attributes = {name: dict.fromkeys(each, "") for name, each in marks.items()}
        marked = pool.transform(unit.bitcode, Transform(attributes=attributes))
        if not (flaws := checker.flaws(unit.emit(marked))):
            return replace(unit, bitcode=marked)
        if not (milder := {name: marks[name][:-1] for flaw in flaws for name in flaw.functions if marks.get(name)}):
            break
        marks |= milder
    return unit
