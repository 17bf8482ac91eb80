"""The actions that a new speed policy is given: other whole lists, and single edits of -O3's."""

from passopt import catalogue
from passopt.catalogue import CFG, CFG_COMMON, CFG_LATE, INSTCOMBINE, LICM, Passes
from passopt.plans.speed_pipelines import LOOPS, REDUNDANCY, ROTATE, SCALAR, STOCK, UNROLLING, VECTORS
from passopt.policy.actions import Action

_NO_SELECTS = "simplifycfg<no-speculate-blocks;no-simplify-cond-branch>"
_AFTER_UNROLLING = ("early-cse<memssa>", "gvn", "dse", INSTCOMBINE, "slp-vectorizer", "vector-combine", INSTCOMBINE)


def _swapped(swaps: dict[str, str]) -> Passes:
    """The stock list with each use of a pass replaced, or left out."""
    return tuple(filter(None, (swaps.get(name, name) for name in STOCK)))


_STARTS: tuple[Passes, ...] = (
    STOCK,
    (*VECTORS, *UNROLLING),
    (*SCALAR, *REDUNDANCY),
    (*SCALAR, *REDUNDANCY, *VECTORS, *UNROLLING),
    (*SCALAR, *LOOPS, *UNROLLING[:1], *REDUNDANCY, *VECTORS, *UNROLLING[1:]),
    (*SCALAR, *LOOPS, *REDUNDANCY, *LOOPS, *VECTORS, *UNROLLING),
    _swapped({INSTCOMBINE: "instsimplify"}),
    _swapped(dict.fromkeys((CFG, CFG_COMMON, CFG_LATE, UNROLLING[-1]), _NO_SELECTS)),
    _swapped({CFG_COMMON: CFG, CFG_LATE: "simplifycfg<switch-to-lookup;no-keep-loops>"}),
    _swapped({LICM: "", "loop-mssa(licm<no-allowspeculation>)": ""}),
    _swapped({"loop-vectorize": "", "slp-vectorizer": "", "loop-unroll<O3>": ""}),
    _swapped({"gvn": "gvn<no-pre;no-load-pre>", "jump-threading": ""}),
)
_DROPPED = (
    *("jump-threading", "reassociate", "tailcallelim", "constraint-elimination", "aggressive-instcombine", ROTATE),
    *(LOOPS[4], "loop(loop-idiom)", "loop(indvars)", "loop(loop-unroll-full)", "mldst-motion", "gvn", CFG_COMMON),
    *("loop-vectorize", "loop-load-elim", CFG_LATE, "slp-vectorizer", "loop-unroll<O3>", UNROLLING[-1]),
)
_AT_THE_END: tuple[Passes, ...] = (
    *((name,) for name in ("gvn", "gvn-hoist", "sink", "lower-switch", "reassociate", "jump-threading")),
    ("loop(loop-reduce)", INSTCOMBINE),
    ("loop-unroll<O3;partial;runtime>", INSTCOMBINE, CFG),
    (CFG,),
    _AFTER_UNROLLING,
    REDUNDANCY,
)
_IN_THE_MIDDLE: tuple[Passes, ...] = (
    *((name,) for name in ("gvn-hoist", "sink", "lower-switch", "slp-vectorizer", "loop-unroll<O3;partial;runtime>")),
    ("loop-vectorize<interleave-forced-only>",),
    ("simplifycfg<bonus-inst-threshold=4;no-keep-loops>",),
    ("reg2mem", "jump-threading", "sroa<modify-cfg>"),
)


# Most edits help now and then, and cost 20% or more elsewhere. These never cost a hot training function over 12%.
GENTLE_EDITS = frozenset(
    {
        *(Action("drop", (name,)) for name in ("jump-threading", "loop-load-elim", CFG_COMMON)),
        *(Action("append", (option,)) for option in ("-slp-threshold=4", "-unswitch-threshold=400")),
        *(Action("insert", (name,)) for name in ("gvn-hoist", "slp-vectorizer", "loop-unroll<O3;partial;runtime>")),
    }
)


def speed_action_names() -> tuple[str, ...]:
    actions = (
        Action("stop"),
        *(Action("start", passes) for passes in _STARTS),
        *(Action("drop", (name,)) for name in _DROPPED),
        *(Action("append", (option,)) for option in catalogue.PASS_OPTIONS),
        *(Action("append", passes) for passes in _AT_THE_END),
        *(Action("insert", passes) for passes in _IN_THE_MIDDLE),
    )
    return tuple(action.name for action in actions)
