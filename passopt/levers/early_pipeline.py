"""The lever of the early module pipeline, which inlines and cleans up before each function gets its own passes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from passopt import catalogue
from passopt.catalogue import CFG, CFG_COMMON, INSTCOMBINE, STOCK_PIECES, Passes
from passopt.engines.interface import Transform
from passopt.errors import InputError
from passopt.plans.builder import Builder
from passopt.plans.lever import Decision, Lever, Recipe, Sampling
from passopt.plans.plan import AnyPlan, ModuleStage, Plan

_LEAN = (
    *("sroa<modify-cfg>", "early-cse<memssa>", "simplifycfg<no-speculate-blocks;no-simplify-cond-branch>"),
    *("instsimplify", "adce"),
)
_LIGHT = ("sroa<modify-cfg>", "early-cse<memssa>", CFG, INSTCOMBINE, "adce")
_MEDIUM = (
    *("sroa<modify-cfg>", "early-cse<memssa>", "correlated-propagation", CFG, INSTCOMBINE),
    *("gvn<no-pre;no-load-pre>", "memcpyopt", "dse", "adce", CFG_COMMON, INSTCOMBINE),
)
_STOCK = tuple(name for piece in ("early", "loops", "redundancy", "clean-up") for name in STOCK_PIECES[piece])


def _inlining_with(clean_up: Passes) -> str:
    return (
        "require<globals-aa>,function(invalidate<aa>),"
        f"cgscc(devirt<4>(inline,function-attrs,function({','.join(clean_up)},coro-elide),"
        "function-attrs,coro-split)),deadargelim,coro-cleanup,function(lower-constant-intrinsics),ipsccp,globalopt,"
        "globaldce,elim-avail-extern,rpo-function-attrs"
    )


# They differ in the clean-up after each inlining. The less it does, the more is left to each function's own passes.
EARLY_PIPELINES = {
    "lean": _inlining_with(_LEAN),
    "medium": _inlining_with(_MEDIUM),
    "stock": _inlining_with(_STOCK),
    "light": _inlining_with(_LIGHT),
}


def usual_pipeline(functions: Collection[str]) -> str:
    """Return the pipeline to start with. The inliner judges C++'s and Rust's small functions better once cleaned up."""
    mangled = sum(name.startswith(("_Z", "_R")) for name in functions)
    return EARLY_PIPELINES["medium" if 2 * mangled > len(functions) else "lean"]


def compilers_way(clean_up: Passes, late: Passes) -> str:
    """Return the compiler's own inlining and function passes, to follow `PREPARE`."""
    return (
        f"function({INSTCOMBINE},{CFG}),require<globals-aa>,function(invalidate<aa>),"
        f"cgscc(devirt<4>(inline,function-attrs,function({','.join(clean_up)},coro-elide),function-attrs,coro-split)),"
        f"function(lower-constant-intrinsics,{','.join(late)})"
    )


_COMPILERS_WAY = compilers_way(_STOCK, STOCK_PIECES["late"])
# For IR that is optimised already. It changes no signature and passes no value between functions, so one that it
# leaves alone keeps its code. lld's passes leave work for two more rounds.
SECOND_ROUND = f"{_COMPILERS_WAY},{_COMPILERS_WAY},globaldce"
# For a function that a call site was inlined into, by whether it was optimised already.
CLEAN_UPS = {False: _LEAN, True: (INSTCOMBINE, CFG, *_STOCK, *STOCK_PIECES["late"])}


@dataclass(frozen=True)
class EarlyPipeline(Lever):
    """It also compiles the functions that a repair has put back, with `stock_pipeline` and `stock_options`."""

    choices: Sequence[str] = tuple(EARLY_PIPELINES.values())
    stock_pipeline: str = _COMPILERS_WAY
    stock_options: tuple[str, ...] = ()
    stock_first: bool = False  # those functions are finished before `prepare`, which then leaves them alone

    name, cause = "stage", "cause:    the early module pipeline"

    def apply(self, plan: Plan, builder: Builder, recipe: Recipe) -> None:
        stage = plan.early
        if not stage.optimised:
            put_back = self._put_back(stage.stock, builder)
            prepare = Transform(pipeline=stage.prepare, frozen=frozenset(stage.stock if self.stock_first else ()))
            recipe.prepare += [*put_back, prepare] if self.stock_first else [prepare, *put_back]
        frozen = builder.frozen.union(plan.frozen, stage.stock)
        recipe.early = replace(recipe.early, pipeline=stage.pipeline, frozen=frozen)

    def _put_back(self, stock: Mapping[str, Sequence[str]], builder: Builder) -> list[Transform]:
        """Return the jobs that compile `stock` functions and their callees, seeing only the others' attributes."""
        if not stock:
            return []
        others = frozenset(builder.graph().functions).difference(stock, *stock.values())
        own = Transform(pipeline=self.stock_pipeline, frozen=others, options=self.stock_options)
        return [Transform(pipeline="cgscc(function-attrs)"), own]

    def check(self, plan: Plan, unchecked: bool) -> None:
        passes = catalogue.module_leaves(plan.early.prepare) + catalogue.module_leaves(plan.early.pipeline)
        if not plan.early.optimised and (missing := [name for name in catalogue.REQUIRED_PASSES if name not in passes]):
            raise InputError(f"the plan leaves out {missing[0]}, which a correct object needs")
        if not unchecked:
            catalogue.check_module_passes(passes)

    def without_withdrawn(self, plan: AnyPlan, secrets: bool) -> AnyPlan:
        prepare, pipeline = map(catalogue.without_withdrawn, (plan.early.prepare, plan.early.pipeline))
        return plan.with_early(prepare=prepare, pipeline=pipeline)

    def decisions(self, plan: Plan, functions: Sequence[str]) -> list[Decision]:
        return [Decision(self.name, passes=plan.early.pipeline)]

    def keeping(self, plan: AnyPlan, decisions: Sequence[Decision]) -> AnyPlan:
        """Return `plan` as it is: an object needs this lowering, and undoing a repair would bring its flaw back."""
        return plan

    def draw(self, plan: AnyPlan, builder: Builder, sampling: Sampling) -> AnyPlan:
        if plan.early.optimised or sampling.rng.random() < 0.1:
            again = SECOND_ROUND if builder.may_restage and sampling.rng.random() < 0.5 else ""
            return replace(plan, stage=ModuleStage(pipeline=builder.pool.spell(again), backend=plan.early.backend))
        return plan.with_early(pipeline=builder.pool.spell(sampling.rng.choice(self.choices)))
