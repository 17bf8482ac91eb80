"""Building a unit from a plan. Search, training and replay all come this way, so they get the same bytes."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from dataclasses import replace as with_fields
from functools import cache, cached_property, lru_cache
from typing import ClassVar

from msgspec import msgpack
from msgspec.structs import replace

from passopt.catalogue import PREPARE, STOCK, Passes
from passopt.compiler.skipping import OLDEST_LLVM
from passopt.compiler.unit import MAX_FUNCTIONS, Unit
from passopt.engines.interface import Transform
from passopt.engines.pool import EnginePool
from passopt.engines.survey import FunctionSummary
from passopt.errors import LimitError
from passopt.objects.object_file import ObjectFile
from passopt.plans.call_graph import CallGraph
from passopt.plans.exclusions import excluded_functions
from passopt.plans.lever import Lever, Recipe
from passopt.plans.plan import Plan
from passopt.plans.task import FunctionTask

_MODULES_KEPT = 12
# What _FORTIFY_SOURCE calls where it knows a buffer's size. The printf family is checked wherever it is called.
_BOUNDS_CHECK = re.compile(r"__(?!v?(f?w?|d|as|obstack_v?)printf_|v?syslog_|longjmp_|fdelt_)\w+_chk|\w*fortify\w*")


@dataclass(frozen=True)
class StagedModule:
    """The IR of a unit part of the way through a plan."""

    bitcode: bytes
    pool: EnginePool

    @cached_property
    def functions(self) -> dict[str, FunctionSummary]:
        found = self.pool.survey(self.bitcode)
        return {function.name: function for function in found if function.linkage != "available_externally"}

    @cached_property
    def graph(self) -> CallGraph:
        return CallGraph(self.functions.values())

    @cached_property
    def call_sites(self) -> dict[tuple[str, str], tuple[float, ...]]:
        """What LLVM's inliner knows of each caller and callee."""
        return {(site.caller, site.callee): site.features for site in self.pool.call_sites(self.bitcode)}


class Builder(ABC):
    """Builds one unit from plans, and knows which of its functions no plan may change. An objective is one."""

    levers: ClassVar[tuple[Lever, ...]] = ()  # in the order in which they take effect
    for_speed: ClassVar[bool] = False  # so the user's own profile may steer the baseline
    stock_passes: ClassVar[Passes] = STOCK  # the compiler's own function passes at the objective's level

    def __init__(self, unit: Unit, pool: EnginePool, is_excluded: Callable[[str], bool] | None, secrets: bool) -> None:
        self.unit, self.pool, self._is_excluded, self.secrets = unit, pool, is_excluded, secrets
        # Other files may count on an inline function that the baseline has, and dropping it saves no linked byte.
        self.kept = unit.pinned.union(
            name for name, symbol in unit.baseline.defined.items() if symbol.binding == "weak"
        )
        self._symbols = unit.baseline.symbols | unit.linkable
        self._module = lru_cache(_MODULES_KEPT)(self._new_module)
        self._unit_with = cache(lambda flags: with_fields(unit, flags=unit.flags + flags) if flags else unit)
        self._graph = cache(lambda jobs: CallGraph(pool.survey(self._module((), jobs).bitcode)))

    @property
    @abstractmethod
    def frame_growth(self) -> int:
        """The bytes of stack that a chain of calls may gain."""

    def graph(self, prepare: str = PREPARE) -> CallGraph:
        """Return the call graph after `prepare`, or with none after the compiler's own passes."""
        return self._graph(_encoded([Transform(pipeline=prepare)]) if prepare else (b"",))

    @cached_property
    def source(self) -> CallGraph:
        """The call graph before any function is inlined by choice."""
        if self.pool.info.runs_modules and not self._is_excluded:
            graph = self.graph()
        else:
            graph = CallGraph(self.pool.survey(self.unit.bitcode))
        if len(graph.functions) > MAX_FUNCTIONS:
            raise LimitError(f"{self.unit.name} has more functions than the limit of {MAX_FUNCTIONS}")
        return graph

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes with the code, but not with paths, comments or debug information."""
        graph = self.graph() if self.pool.info.runs_modules else self.source
        parts = sorted(name.encode() + function.digest for name, function in graph.functions.items())
        return hashlib.sha256(b"".join(parts)).hexdigest()[:32]

    @cached_property
    def excluded(self) -> frozenset[str]:
        return frozenset(excluded_functions(self, self._is_excluded) if self._is_excluded else ())

    @cached_property
    def placed(self) -> frozenset[str]:
        """The functions that the programmer gave a section, or made naked or an interrupt handler."""
        return frozenset(name for name, function in self.source.functions.items() if function.placed)

    @cached_property
    def unnamed(self) -> frozenset[str]:
        """The functions that no plan may change and that have no symbol, so that the checks cannot find their code."""
        private = {name for name, function in self.source.functions.items() if function.linkage == "private"}
        numbered = {name for name in self.placed | self.excluded | private if name.isdigit() or not name}
        return frozenset(private | numbered | {"" for _ in numbered})  # the engines know all of those as ""

    @cached_property
    def frozen(self) -> frozenset[str]:
        """The functions that stay as the compiler made them."""
        return self.placed | self.excluded | self.unnamed

    @cached_property
    def frozen_branches(self) -> bool:
        """Whether a frozen function has branches, which most options of the code generator would lay out anew."""
        return any(self.source.functions[name].blocks > 2 for name in self.frozen & self.source.functions.keys())

    @cached_property
    def fortified(self) -> bool:
        """Whether the unit checks buffer sizes. Such a check is dropped unless earlier passes worked the size out."""
        if any(map(_BOUNDS_CHECK.fullmatch, self.unit.baseline.undefined)):
            return True
        # The checks in the C library's wrappers would have shown above. The program's own may end in anything.
        if b"llvm.objectsize" not in self.unit.bitcode:
            return False
        functions = {function.name: function for function in self.pool.survey(self.unit.bitcode)}
        return any(
            function.checks_bounds
            and f"__{name.removesuffix('.inline')}_chk" not in function.calls.keys() - functions.keys()
            for name, function in functions.items()
        )

    @property
    def may_restage(self) -> bool:
        """Whether a plan may replace the compiler's own module pipeline. Otherwise it can only add passes to it."""
        return not (self.unnamed or self.fortified) and self.pool.info.runs_modules

    @property
    def can_skip(self) -> bool:
        """Whether single functions can do without passes of the code generator."""
        return self.unit.compiler.major >= OLDEST_LLVM and self.pool.info.runs_modules and not self.unnamed

    def spell(self, passes: str) -> str:
        """Return a function's list as the engine is to run it."""
        return self.pool.spell(passes)

    def recipe(self, plan: Plan) -> Recipe:
        recipe = Recipe()
        for lever in self.levers:
            lever.apply(plan, self, recipe)
        return recipe

    def transform(self, bitcode: bytes, job: Transform) -> bytes:
        return self.pool.transform(bitcode, replace(job, pipeline=self.pool.spell(job.pipeline), keep=self.kept))

    def _new_module(self, flags: tuple[str, ...], jobs: tuple[bytes, ...]) -> StagedModule:
        """Return the IR after encoded `jobs`. An empty one stands for the compiler's own passes."""
        if not jobs[-1]:
            return StagedModule(self._unit_with(flags).optimised_bitcode, self.pool)
        before = self._module(flags, jobs[:-1]).bitcode if jobs[:-1] else self.unit.bitcode
        return StagedModule(self.transform(before, msgpack.decode(jobs[-1], type=Transform)), self.pool)

    def module_of(self, recipe: Recipe, more: Sequence[Transform] = ()) -> StagedModule:
        """Return the module after the jobs that `recipe` has so far ahead of the functions' passes, and `more`."""
        jobs = _encoded([*recipe.prepare, *[recipe.early] * bool(recipe.early.pipeline), *recipe.after_early, *more])
        return self._module((), jobs) if recipe.prepare else self._module(recipe.flags, (b"", *jobs))

    def staged(self, plan: Plan) -> StagedModule:
        """Return the module after the early pipeline, where each function's own passes start."""
        return self.module_of(self.recipe(plan))

    def prepared(self) -> StagedModule:
        """Return the module that the early pipeline inlines in."""
        return self._module((), _encoded([Transform(pipeline=PREPARE)]))

    def finished(self, plan: Plan) -> bytes:
        """Return the IR that the code generator gets."""
        recipe = self.recipe(plan)
        return self.transform(self.module_of(recipe, recipe.shared).bitcode, recipe.late)

    def build(self, plan: Plan) -> ObjectFile:
        """Return the plan's object, with no check of it."""
        if plan.stage is None:
            return self.unit.baseline
        recipe = self.recipe(plan)
        return self._unit_with(recipe.flags).emit(self.finished(plan), recipe.codegen, recipe.skips)

    def assembly(self, plan: Plan) -> bytes:
        if plan.stage is None:
            return self.unit.assembly(self.unit.optimised_bitcode)
        recipe = self.recipe(plan)
        return self._unit_with(recipe.flags).assembly(self.finished(plan), recipe.codegen, recipe.skips)

    def tasks(self, plan: Plan, names: Iterable[str] | None = None) -> list[FunctionTask]:
        """Return a task for each of `names`, or of all functions, that passes may change after the early pipeline."""
        staged, baseline = self.module_of(recipe := self.recipe(plan)), self.unit.baseline
        open_names = [
            name
            for name in (staged.functions if names is None else names)
            if name in staged.functions
            and name not in self.frozen
            and "optnone" not in staged.functions[name].attributes
        ]
        return [
            FunctionTask(
                slice=replace(
                    piece,
                    backend=plan.early.backend,
                    own_backend=recipe.slice_options.get(piece.name),
                    attributes=recipe.late.attributes.get(piece.name, {}),
                ),
                architecture=baseline.architecture,
                optimised=plan.early.optimised,
                baseline_code=baseline.functions.get(piece.name, 0),
                frame_limit=baseline.frame_limit(piece.name, self.frame_growth),
                symbols=self._symbols,
                stock_passes=self.stock_passes,
            )
            for piece in self.pool.slices(staged.bitcode, open_names)
        ]


def _encoded(jobs: Iterable[Transform]) -> tuple[bytes, ...]:
    return tuple(msgpack.encode(job, order="deterministic") for job in jobs)
