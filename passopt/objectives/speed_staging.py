"""Taking a unit through a speed plan. Tuning, training and replay all come this way, so they get the same bytes."""

import hashlib
import re
import tempfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace as with_fields
from functools import cache, cached_property, lru_cache

from msgspec import msgpack
from msgspec.structs import replace

from passopt.catalogue import PASS_OPTIONS, Passes, split_pipeline
from passopt.checks.checker import Checker
from passopt.checks.flaw import Flaw
from passopt.compiler.flags import level_of
from passopt.compiler.unit import Unit
from passopt.engines.interface import Measurement, Slice, Transform
from passopt.engines.pool import EnginePool
from passopt.errors import CompileFailure, InputError
from passopt.levers import codegen_options
from passopt.objects.object_file import ObjectFile
from passopt.plans import speed_pipelines
from passopt.plans.plan import ModuleStage, SpeedPlan
from passopt.plans.staging import StagedModule, Staging
from passopt.plans.task import FunctionTask
from passopt.search.repair import Repair

COMPILERS_OWN = "compiler's"  # the stage that is all of its -O3, so that a plan only adds passes
FRAME_GROWTH = 4096  # bytes: inlining and unrolling are meant to use more stack
MAX_PROFILE_BYTES = 256 << 20
_USE_COUNTS = "pgo-instr-use"
# A static function's counts go by its file's name alone, so they hold from any folder.
_BEFORE_COUNTS = (
    f"-inline-threshold={speed_pipelines.EARLY_INLINE_THRESHOLD}",
    "-static-func-full-module-prefix=false",
)
_O3_INLINE_THRESHOLD = 250
_VECTORISER_FLAG = re.compile(r"-f(no-)?(?:tree-)?(slp-)?vectorize")
_IN_EVERY_HOSTED_LINK = re.compile(
    r"mem(cpy|move|set|cmp|chr)|bcmp|strlen|__stack_chk_fail|_GLOBAL_OFFSET_TABLE_|_Z.*|__cxa_.*|__gxx_.*|_Unwind_.*"
)
KEEP_SELECTS = "-disable-cgp-select2branch"  # or branch counts would make a branch of each predictable select
_SAME_FLOATS = "-hints-allow-reordering=false"  # or a forced vector width would let sums be reordered


def with_lists(plan: SpeedPlan, lists: Mapping[str, Passes]) -> SpeedPlan:
    """A policy's list holds passes and their options. A plan keeps them apart, as `opt` does."""
    return replace(
        plan,
        functions=plan.functions | {name: ",".join(p for p in lists[name] if p not in PASS_OPTIONS) for name in lists},
        options={name: found for name in lists if (found := tuple(p for p in lists[name] if p in PASS_OPTIONS))},
    )


def _unpacked(profile: bytes) -> bytes:
    try:
        unpacker = zlib.decompressobj()
        content = unpacker.decompress(profile, MAX_PROFILE_BYTES)
    except zlib.error as error:
        raise InputError("the plan's profile is corrupt") from error
    if not unpacker.eof:
        raise InputError(f"the plan's profile is cut short, or past the limit of {MAX_PROFILE_BYTES >> 20} MiB")
    return content


class SpeedStaging:
    def __init__(
        self, unit: Unit, pool: EnginePool, excluded: Callable[[str], bool] | None = None, no_secrets: bool = False
    ) -> None:
        self.unit, self.pool = unit, pool
        self.rules = Staging(unit, pool, excluded, FRAME_GROWTH, no_secrets)  # the same for any objective
        self._at_level, self._checker = cache(self._unit_at), cache(self._new_checker)
        self._checked = lru_cache(maxsize=4)(self._check_once)
        self._start = lru_cache(maxsize=4)(self._start_once)
        self._transform = lru_cache(maxsize=12)(self._transform_once)

    @cached_property
    def fingerprint(self) -> str:
        """Of the code, and of the CPU and floating-point modes that it is for: a timing holds for no other."""
        settings = sorted({function.settings for function in self.rules.source.functions.values()})
        return hashlib.sha256(repr((self.rules.fingerprint, settings)).encode()).hexdigest()[:32]

    @property
    def stageable(self) -> bool:
        """Otherwise a plan can only add passes to the compiler's own."""
        return not self.rules.first_stage.optimised

    def plan(self, stage: str = "stock", profile: bytes = b"") -> SpeedPlan:
        """Every function has the stock passes."""
        info, level = self.pool.info, level_of(self.unit.flags)
        plan = SpeedPlan(
            engine=info.name,
            llvm=info.llvm_version,
            fingerprint=self.fingerprint,
            level="-O2" if level == "-O2" else "-O3",
            stage=ModuleStage(backend=() if self.rules.frozen else (codegen_options.ALIGNED_FUNCTIONS,)),
            frozen=tuple(sorted(self.rules.frozen)),
        )
        if stage == COMPILERS_OWN or not self.stageable:
            return plan
        prepare = speed_pipelines.WITH_COUNTS if profile else speed_pipelines.PREPARE
        return replace(
            plan,
            stage=ModuleStage(
                prepare, {}, self.pool.spell(speed_pipelines.STAGES[stage]), (codegen_options.ALIGNED_FUNCTIONS,)
            ),
            default=self.pool.spell(",".join(speed_pipelines.STOCK)),
            ending=speed_pipelines.ENDING,
            profile=profile,
        )

    def _transform_once(self, bitcode: bytes, encoded: bytes, profile: bytes) -> bytes:
        transform = msgpack.decode(encoded, type=Transform)
        if not profile:
            return self.pool.transform(bitcode, transform)
        with tempfile.NamedTemporaryFile(prefix="passopt-") as file:
            file.write(_unpacked(profile))
            file.flush()
            options = (*transform.options, f"-pgo-test-profile-file={file.name}")
            return self.pool.transform(bitcode, replace(transform, options=options))

    def _apply(self, bitcode: bytes, transform: Transform, profile: bytes = b"") -> bytes:
        transform = replace(transform, pipeline=self.pool.spell(transform.pipeline), keep=self.rules.kept, backend=())
        return self._transform(bitcode, msgpack.encode(transform, order="deterministic"), profile)

    def counting_object(self) -> ObjectFile:
        """Code that counts its branches when it runs, for LLVM's profile runtime."""
        pipeline = f"{speed_pipelines.BEFORE_COUNTS},pgo-instr-gen,instrprof"
        counting = self._apply(self.unit.bitcode, Transform(pipeline=pipeline, options=_BEFORE_COUNTS))
        return with_fields(self.unit, flags=(*self.unit.flags, "-O1")).emit(counting)

    def _start_once(self, stock: bytes) -> bytes:
        """Return the IR in which these functions have had all of -O3, before any branch counts could steer it."""
        if not (functions := msgpack.decode(stock, type=dict[str, tuple[str, ...]])):
            return self.unit.bitcode
        threshold = f"-inlinedefault-threshold={_O3_INLINE_THRESHOLD}"
        return self.rules.in_the_compilers_way(self.unit.bitcode, functions, speed_pipelines.COMPILERS_WAY, threshold)

    def staged(self, plan: SpeedPlan) -> StagedModule:
        stage = plan.stage
        assert stage, "a plan that keeps the baseline has no stage"
        if stage.optimised:
            return StagedModule(stage, self._at_level(plan.level).optimised_bitcode, self.pool)
        options = _BEFORE_COUNTS if _USE_COUNTS in stage.prepare else ()
        first = Transform(pipeline=stage.prepare, options=options, frozen=frozenset(stage.stock))
        prepared = self._apply(self._start(msgpack.encode(stage.stock)), first, plan.profile)
        # A plan is users' text: its decisions hold only where they are legal now.
        inlining = {name: way for name, way in stage.inlining.items() if self.rules.graph().allows(name, way)}
        threshold = _O3_INLINE_THRESHOLD if plan.inline_threshold is None else plan.inline_threshold
        option = "-inlinedefault-threshold" if threshold == _O3_INLINE_THRESHOLD else "-inline-threshold"
        transform = Transform(
            pipeline=stage.pipeline, inlining=inlining, options=(f"{option}={threshold}",), frozen=first.frozen
        )
        return StagedModule(stage, self._apply(prepared, transform), self.pool)

    def own_passes(self, plan: SpeedPlan) -> Transform:
        """Those of the functions that the plan names."""
        return Transform(
            functions={name: self._spell(passes) for name, passes in plan.functions.items()},
            function_options={name: (*options, _SAME_FLOATS) for name, options in plan.options.items()},
            analyses=speed_pipelines.ANALYSES,
            frozen=self.rules.frozen.union(plan.frozen),
            backend=(),
        )

    def digest(self, plan: SpeedPlan, piece: Slice) -> bytes:
        """Of one function's IR after its passes."""
        return self.pool.survey(self.pool.transform(piece.bitcode, self.own_passes(plan)))[0].digest

    def preview(self, plan: SpeedPlan, piece: Slice, cost: int = 0) -> Measurement:
        """The digest and features of one function's IR after its passes. No code is generated."""
        bitcode = self.pool.transform(piece.bitcode, self.own_passes(plan))
        (summary,), (after,) = self.pool.survey(bitcode), self.pool.slices(bitcode, [piece.name])
        return Measurement(summary.digest, cost, features=after.features)

    def finished(self, plan: SpeedPlan) -> bytes:
        """The functions that the plan does not name go first, so that a search does that work once."""
        own = self.own_passes(plan)
        others = Transform(
            functions=dict.fromkeys(plan.functions, ""),
            default=self._spell(plan.default),
            analyses=own.analyses,
            frozen=own.frozen,
        )
        return self._apply(self._apply(self.staged(plan).bitcode, others), replace(own, pipeline=plan.ending))

    def _options(self, stage: ModuleStage) -> tuple[str, ...]:
        return (*stage.backend, *([KEEP_SELECTS] if _USE_COUNTS in stage.prepare and self.rules.secrets else []))

    def build(self, plan: SpeedPlan) -> ObjectFile:
        if plan.stage is None:
            return self.unit.baseline
        return self._at_level(plan.level).emit(self.finished(plan), self._options(plan.stage))

    def assembly(self, plan: SpeedPlan) -> bytes:
        if plan.stage is None:
            return self.unit.assembly(self.unit.optimised_bitcode)
        return self._at_level(plan.level).assembly(self.finished(plan), self._options(plan.stage))

    def _unit_at(self, level: str) -> Unit:
        return (
            self.unit if level == level_of(self.unit.flags) else with_fields(self.unit, flags=(*self.unit.flags, level))
        )

    def _spell(self, passes: str) -> str:
        """Less the vectorisers that the user's flags turn off."""
        return self.pool.spell(
            ",".join(name for name in split_pipeline(passes) if not name.startswith(self._turned_off))
        )

    @cached_property
    def _turned_off(self) -> tuple[str, ...]:
        last = {bool(found[2]): found[1] for flag in self.unit.flags if (found := _VECTORISER_FLAG.fullmatch(flag))}
        return tuple("slp-vectorizer" if slp else "loop-vectorize" for slp, negated in last.items() if negated)

    def _new_checker(self, linked: bool) -> Checker:
        called = self.rules.source.callers

        def linkable(name: str) -> bool:
            return linked and (name in called or bool(_IN_EVERY_HOSTED_LINK.fullmatch(name)))

        return Checker(self.unit.baseline, with_fields(self.rules.check_rules, for_size=False, linkable=linkable))

    def _check_once(self, encoded: bytes, linked: bool) -> tuple[SpeedPlan, ObjectFile, list[Flaw]]:
        plan = msgpack.decode(encoded, type=SpeedPlan)
        return Repair(self.rules, self._checker(linked)).run(plan, self.build(plan), self.build)

    def checked(self, plan: SpeedPlan, linked: bool) -> tuple[SpeedPlan, ObjectFile]:
        """Return the plan as repaired and its object, or raise CompileFailure. Where it is `linked` and run, the
        object may call a little more than the baseline."""
        plan, built, flaws = self._checked(msgpack.encode(plan), linked)
        if flaws:
            raise CompileFailure("refused", flaws[0].reason)
        return plan, built

    def tasks(self, plan: SpeedPlan, names: list[str] | None = None) -> list[FunctionTask]:
        tasks = self.rules.tasks(self.staged(plan), names)
        done = plan.stage.stock if plan.stage else {}
        return [
            with_fields(t, stock_passes=() if t.name in done else speed_pipelines.STOCK, baseline_code=0) for t in tasks
        ]
