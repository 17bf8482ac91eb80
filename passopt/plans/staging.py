"""Taking a unit through a plan. Search, training and replay all come this way, so they get the same bytes."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from passopt.checks.flaw import Rules
from passopt.compiler.toolchain import taken_by
from passopt.compiler.unit import MAX_FUNCTIONS, Unit
from passopt.engines.interface import Transform
from passopt.engines.pool import EnginePool
from passopt.engines.survey import FunctionSummary
from passopt.errors import LimitError
from passopt.levers import codegen_options
from passopt.levers.inlining import CallGraph
from passopt.objects.object_file import DEFAULT_FRAME_GROWTH, ObjectFile
from passopt.plans import size_pipelines
from passopt.plans.exclusions import excluded_functions
from passopt.plans.plan import ModuleStage, Plan
from passopt.plans.task import FunctionTask

_NO_OUTLINING = ("-mno-outline", "-enable-machine-outliner=never")
# What _FORTIFY_SOURCE calls where it knows a buffer's size. The printf family is checked wherever it is called.
_BOUNDS_CHECK = re.compile(r"__(?!v?(f?w?|d|as|obstack_v?)printf_|v?syslog_|longjmp_|fdelt_)\w+_chk|\w*fortify\w*")


@dataclass(frozen=True)
class StagedModule:
    stage: ModuleStage
    bitcode: bytes
    pool: EnginePool

    @cached_property
    def functions(self) -> dict[str, FunctionSummary]:
        found = self.pool.survey(self.bitcode)
        return {function.name: function for function in found if function.linkage != "available_externally"}


class Staging:
    def __init__(
        self,
        unit: Unit,
        pool: EnginePool,
        excluded: Callable[[str], bool] | None = None,
        frame_growth: int = DEFAULT_FRAME_GROWTH,
        no_secrets: bool = False,
    ) -> None:
        self.unit, self.pool, self.frame_growth, self.secrets = unit, pool, frame_growth, not no_secrets
        self._excluded = excluded
        # Other files may count on an inline function that the baseline has, and dropping it saves no linked byte.
        self.kept = frozenset(name for name, symbol in unit.baseline.defined.items() if symbol.binding == "weak")
        self._prepared: dict[str, bytes] = {}
        self._graphs: dict[str, CallGraph] = {}

    @cached_property
    def check_rules(self) -> Rules:
        # That is how users say that a linker script places functions by the names of their sections.
        words = {*self.unit.flags, *self.unit.expansion.words}
        same_calls = "-ffunction-sections" in words and not words.isdisjoint(_NO_OUTLINING)
        later = not self.unit.from_linker
        excluded = self.excluded if later else frozenset()  # a link excludes only what was not compiled for size
        return Rules(self.frame_growth, self.secrets, linked_later=later, same_calls=same_calls, excluded=excluded)

    def prepared(self, pipeline: str) -> bytes:
        if pipeline not in self._prepared:
            transform = Transform(pipeline=self.pool.spell(pipeline), keep=self.kept)
            bitcode = self.pool.transform(self.unit.bitcode, transform) if pipeline else self.unit.optimised_bitcode
            self._prepared[pipeline] = bitcode
        return self._prepared[pipeline]

    def graph(self, prepare: str = size_pipelines.PREPARE) -> CallGraph:
        if prepare not in self._graphs:
            self._graphs[prepare] = CallGraph(self.pool.survey(self.prepared(prepare)))
        return self._graphs[prepare]

    @cached_property
    def source(self) -> CallGraph:
        """The functions before any is inlined by choice."""
        if self.pool.info.runs_modules and not self._excluded:
            graph = self.graph()
        else:
            graph = CallGraph(self.pool.survey(self.unit.bitcode))
        if len(graph.functions) > MAX_FUNCTIONS:
            raise LimitError(f"{self.unit.name} has more functions than the limit of {MAX_FUNCTIONS}")
        return graph

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the code, but not with paths, comments or debug information."""
        graph = self.graph() if self.pool.info.runs_modules else self.source
        parts = sorted(name.encode() + function.digest for name, function in graph.functions.items())
        return hashlib.sha256(b"".join(parts)).hexdigest()[:32]

    @cached_property
    def excluded(self) -> frozenset[str]:
        return frozenset(excluded_functions(self, self._excluded) if self._excluded else ())

    @cached_property
    def frozen(self) -> frozenset[str]:
        """Functions that the programmer placed or the user excluded, and those that inlined an excluded one."""
        functions = self.source.functions
        # A private function has no symbol, so the checks could not find its code.
        placed = {name for name, function in functions.items() if function.placed or function.linkage == "private"}
        frozen = placed | self.excluded
        # IR text numbers the functions that have no name, but the engines know them all as "".
        return frozenset(frozen | {"" for name in frozen if name.isdigit()})

    @cached_property
    def fortified(self) -> bool:
        """Such a check is silently dropped unless the passes before it have worked out the buffer's size."""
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
    def first_stage(self) -> ModuleStage:
        """A frozen function needs the compiler's own inlining and back end, or its code would change after all."""
        if self.frozen:
            return ModuleStage()
        options = taken_by(
            self.unit.compiler, codegen_options.first_options(self.unit.baseline.architecture, self.secrets)
        )
        if self.fortified or not self.pool.info.runs_modules:
            return ModuleStage(backend=options)
        pipeline = size_pipelines.STAGES[size_pipelines.first_stage_name(self.source.functions)]
        return ModuleStage(size_pipelines.PREPARE, {}, self.pool.spell(pipeline), options)

    def in_the_compilers_way(
        self, bitcode: bytes, stock: Mapping[str, Iterable[str]], pipeline: str, *options: str
    ) -> bytes:
        """Run `pipeline` on the `stock` functions and their callees. Of the others it sees the attributes."""
        others = frozenset(self.graph().functions).difference(stock, *stock.values())
        bitcode = self.pool.transform(bitcode, Transform(pipeline="cgscc(function-attrs)"))
        transform = Transform(pipeline=self.pool.spell(pipeline), keep=self.kept, frozen=others, options=options)
        return self.pool.transform(bitcode, transform)

    def stage(self, stage: ModuleStage, frozen: Iterable[str] = ()) -> StagedModule:
        bitcode = self.prepared(stage.prepare)
        if stage.stock and not stage.optimised:
            bitcode = self.in_the_compilers_way(bitcode, stage.stock, size_pipelines.COMPILERS_WAY)
        if stage.pipeline:
            # A plan is users' text: its decisions hold only where they are legal now.
            inlining = {n: way for n, way in stage.inlining.items() if self.graph(stage.prepare).allows(n, way)}
            transform = Transform(
                pipeline=self.pool.spell(stage.pipeline),
                inlining=inlining,
                keep=self.kept,
                frozen=self.frozen.union(frozen, stage.stock),
                backend=stage.backend,
            )
            bitcode = self.pool.transform(bitcode, transform)
        return StagedModule(stage, bitcode, self.pool)

    def finish(self, staged: StagedModule, plan: Plan) -> bytes:
        """The module after each function's passes and the ending."""
        spell = self.pool.spell
        transform = Transform(
            functions={name: spell(passes) for name, passes in plan.functions.items()},
            default=spell(plan.default),
            pipeline=spell(plan.ending),
            keep=self.kept,
            frozen=self.frozen.union(plan.frozen),
            backend=staged.stage.backend,
        )
        return self.pool.transform(staged.bitcode, transform)

    def emit(self, staged: StagedModule, plan: Plan) -> ObjectFile:
        return self.unit.emit(self.finish(staged, plan), staged.stage.backend)

    def build(self, plan: Plan) -> ObjectFile:
        if plan.stage is None:
            return self.unit.baseline
        return self.emit(self.stage(plan.stage, plan.frozen), plan)

    def tasks(self, staged: StagedModule, names: Iterable[str] | None = None) -> list[FunctionTask]:
        """One for each of `names`, or of all functions, that passes may change."""
        open_names = [
            name
            for name in (staged.functions if names is None else names)
            if name in staged.functions
            and name not in self.frozen
            and "optnone" not in staged.functions[name].attributes
        ]
        baseline = self.unit.baseline
        return [
            FunctionTask(
                slice=replace(piece, backend=staged.stage.backend),
                architecture=baseline.architecture,
                optimised=staged.stage.optimised,
                baseline_code=baseline.functions.get(piece.name, 0),
                frame_limit=baseline.frame_limit(piece.name, self.frame_growth),
                symbols=baseline.symbols,
            )
            for piece in self.pool.slices(staged.bitcode, open_names)
        ]
