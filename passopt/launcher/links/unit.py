"""The unit of a link: its merged module, whose cost is the linked image."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

from passopt.compiler.flags import level_of
from passopt.compiler.unit import Unit
from passopt.engines.interface import Transform
from passopt.engines.names import ModuleNames
from passopt.engines.pool import EnginePool
from passopt.errors import PassoptError
from passopt.launcher.links.code_generator import CodeGenerator
from passopt.launcher.links.flavours import flavour_of
from passopt.launcher.links.image import original_name
from passopt.launcher.links.judge import Judge
from passopt.launcher.links.lld import Lld
from passopt.launcher.links.marks import Mark
from passopt.launcher.links.modules import LinkInputs, LtoModule
from passopt.launcher.links.thin import merge, new_names
from passopt.launcher.results import NotForSize, NotForSpeed
from passopt.objects.object_file import ObjectFile, read_object
from passopt.plans.admission import LOST_SETTING, same_code
from passopt.plans.call_graph import CallGraph
from passopt.plans.exclusions import spread

_TYPE_TESTS = (b"llvm.type.test", b"llvm.public.type.test", b"llvm.type.checked")
_ROUNDS_WITHOUT_OUTLINING = 3


@dataclass(frozen=True, kw_only=True)
class MergedUnit(Unit):
    """The merged module of a link. Its `bitcode` is from before lld's passes, and its baseline is lld's code."""

    after_lto: bytes
    inlined: frozenset[tuple[str, str]]
    generator: CodeGenerator

    from_linker = True

    def with_back_end_flags(self, flags: Sequence[str]) -> Self:
        return replace(self, generator=replace(self.generator, settings=(*self.generator.settings, *flags[1::2])))

    def inlinings(self) -> set[tuple[str, str]]:
        return set(self.inlined)

    @property
    def optimised_bitcode(self) -> bytes:
        return self.after_lto

    def generate(self, bitcode: bytes, backend: Sequence[str], more: Sequence[str] = ()) -> tuple[ObjectFile, bytes]:
        return self.generator.generate(bitcode, backend, more)


@dataclass(frozen=True, kw_only=True)
class LinkUnit(MergedUnit):
    """The merged module of a link that can be done again, so that its cost is the image's."""

    identity: bytes  # of all else that decides the image
    judge: Judge = field(compare=False)
    has_os_input: bool

    @property
    def minds_speed(self) -> bool:
        return self.has_os_input

    def cost(self, built: ObjectFile) -> int | str:
        """Return the bytes of the image that `built` gives, or why that is not the same program."""
        verdict = self.judge.baseline.size if built is self.baseline else self.judge.verdict(built.content)
        return verdict if isinstance(verdict, int) else f"the smaller module did not link alike: {verdict}"


@dataclass(frozen=True)
class Link:
    """A link as lld does it, with all that is needed to search it."""

    lld: Lld
    inputs: LinkInputs
    modules: Sequence[LtoModule]
    names: Sequence[ModuleNames]  # of each module
    generator: CodeGenerator
    judge: Judge
    mark: Mark
    identity: bytes


def _null_object(module: LtoModule, generator: CodeGenerator) -> ObjectFile:
    """Return lld's own object with its stack frames. Raises PassoptError unless the null plan gives the same code."""
    ours = generator.generate(module.optimised)[0]
    if not same_code(ours, theirs := read_object(module.object, ours.frames)):
        raise PassoptError(LOST_SETTING)
    return theirs


def _with_sizes_kept(unit: LinkUnit, pool: EnginePool, sizes: dict[str, int]) -> LinkUnit:
    """Return `unit` with functions of these sizes. In one module, the machine outliner finds more to take from them."""
    for _ in range(_ROUNDS_WITHOUT_OUTLINING):
        if not (changed := {name for name, size in unit.baseline.functions.items() if sizes.get(name, size) != size}):
            return unit
        start, end = (
            pool.transform(ir, Transform(not_outlined=frozenset(changed))) for ir in (unit.bitcode, unit.after_lto)
        )
        unit = replace(unit, bitcode=start, after_lto=end, baseline=unit.emit(end))
    raise PassoptError(f"merging ThinLTO's modules changes the excluded function {min(changed)}")


def _named(functions: Collection[str], names: Collection[str]) -> frozenset[str]:
    wanted = set(map(original_name, names))
    return frozenset(name for name in functions if original_name(name) in wanted)


def make_unit(link: Link, pool: EnginePool, scratch: Path, tuned: bool = False) -> tuple[LinkUnit, frozenset[str]]:
    """Return the link's unit and its excluded functions, for size unless it is `tuned`. Raises PassoptError."""
    modules, generator = link.modules, link.generator
    # Only lld's own pipeline can lower the tests of whole-program devirtualisation.
    lowered = any(test in module.start for module in modules for test in _TYPE_TESTS)
    starts = [module.optimised if lowered else module.start for module in modules]
    start, end, renamed = starts[0], modules[0].optimised, [dict[str, str]()]
    words = frozenset[str]().union(*(each.assembly for each in link.names))
    if link.inputs.thin:
        renamed, ends = new_names(modules, link.names), [module.optimised for module in modules]
        joining = partial(flavour_of(link.lld).link_modules, link.lld)
        start, end = (
            merge(joining, pool, stage, renamed, link.inputs.visible | words, scratch / name)
            for name, stage in (("start", starts), ("end", ends))
        )
    source = CallGraph(pool.survey(start))
    for_speed = {name for name, function in source.functions.items() if "optsize" not in function.attributes}
    if tuned and not for_speed:
        raise NotForSpeed("every input of the link was compiled with -Os or -Oz")
    if not tuned and len(for_speed) == len(source.functions):
        raise NotForSize("no input of the link was compiled with -Os or -Oz")
    for_size = [function.attributes for name, function in source.functions.items() if name not in for_speed]
    size_level = "-Oz" if any("minsize" in attributes for attributes in for_size) else "-Os"
    objects = list(pool.threads.map(_null_object, modules, [generator] * len(modules)))
    excluded = _named(source.functions, link.mark.excluded)
    fixed = _named(source.functions, {*link.mark.fixed, *link.judge.baseline.functions_placed_by_script})
    level = str(level_of(generator.settings)) if tuned else size_level
    unit = LinkUnit(
        link.lld.output,
        generator.compiler,
        (level, *generator.driver_flags),
        start,
        generator.generate(end)[0] if link.inputs.thin else objects[0],
        fixed=fixed if tuned else fixed | for_speed,
        pinned=frozenset(name for each in link.names for name in words & (each.local | each.shared)),
        linkable=link.judge.baseline.native_symbols,
        after_lto=end,
        identity=link.identity,
        inlined=frozenset(
            (new.get(callee, callee), new.get(caller, caller))
            for module, new in zip(modules, renamed, strict=True)
            for callee, caller in module.inlinings
        ),
        generator=generator,
        judge=link.judge,
        # At -O2, clang marks a cold function as it marks any at -Os.
        has_os_input=any(attributes.isdisjoint(("minsize", "cold")) for attributes in for_size),
    )
    if link.inputs.thin and (excluded or fixed):
        kept = set().union(*spread(excluded, fixed, source, CallGraph(pool.survey(end)), unit.inlined))
        sizes = {
            new.get(n, n): size
            for each, new in zip(objects, renamed, strict=True)
            for n, size in each.functions.items()
        }
        unit = _with_sizes_kept(unit, pool, {name: sizes[name] for name in kept & sizes.keys()})
    return unit, excluded
