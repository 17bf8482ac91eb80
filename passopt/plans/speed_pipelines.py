"""-O3 taken apart: what runs before inlining, with it, and on each function after it."""

from passopt.catalogue import CFG, CFG_COMMON, CFG_LATE, INSTCOMBINE, LICM, STOCK_PIECES, Passes

UNSWITCH = "loop-mssa(simple-loop-unswitch<nontrivial;trivial>)"
ROTATE = "loop(loop-rotate<header-duplication>)"

SCALAR: Passes = (*STOCK_PIECES["early"], "libcalls-shrinkwrap")
LOOPS: Passes = (
    *("loop-mssa(loop-instsimplify,loop-simplifycfg)", "loop-mssa(licm<no-allowspeculation>)", ROTATE, LICM, UNSWITCH),
    *(CFG, INSTCOMBINE, "loop(loop-idiom)", "loop(indvars)", "loop(loop-deletion)", "loop(loop-unroll-full)"),
)
REDUNDANCY: Passes = (*STOCK_PIECES["redundancy"], *STOCK_PIECES["clean-up"])
VECTORS: Passes = (
    *("pgo-memop-opt", "move-auto-init", "float2int", ROTATE, "loop(loop-deletion)", "loop-distribute"),
    *("inject-tli-mappings", "loop-vectorize", "infer-alignment", "loop-load-elim", INSTCOMBINE, CFG_LATE),
    *("slp-vectorizer", "vector-combine", INSTCOMBINE),
)
UNROLLING: Passes = (
    *("loop-unroll<O3>", "sroa<preserve-cfg>", "infer-alignment", INSTCOMBINE, LICM, "alignment-from-assumptions"),
    *("instsimplify", "div-rem-pairs", "tailcallelim"),
    "simplifycfg<switch-range-to-icmp;switch-to-arithmetic;speculate-unpredictables>",
)
STOCK: Passes = (*SCALAR, *LOOPS, *REDUNDANCY, *VECTORS, *UNROLLING)

ANALYSES = "require<globals-aa>,require<profile-summary>"
PREPARE = (
    "forceattrs,inferattrs,coro-early,function(lower-expect,simplifycfg,sroa<modify-cfg>,early-cse,callsite-splitting),"
    f"ipsccp,called-value-propagation,globalopt,function(mem2reg,{INSTCOMBINE},{CFG}),always-inline"
)
# Small functions are inlined before branches are counted, so that each copy has counts of its own.
BEFORE_COUNTS = f"{PREPARE},cgscc(inline,function(sroa<modify-cfg>,early-cse,{CFG},{INSTCOMBINE})),globaldce"
EARLY_INLINE_THRESHOLD = 75
USE_COUNTS = "pgo-instr-use"
WITH_COUNTS = f"{BEFORE_COUNTS},{USE_COUNTS},pgo-icall-prom"
LATE_PIPELINE = "globaldce,constmerge,rel-lookup-table-converter"

_LIGHT = (
    *("sroa<modify-cfg>", "early-cse<memssa>", "correlated-propagation", CFG, INSTCOMBINE, "gvn<no-pre;no-load-pre>"),
    *("memcpyopt", "dse", "adce", CFG_COMMON),
)


def _inlining_with(clean_up: Passes) -> str:
    return (
        f"{ANALYSES},function(invalidate<aa>),"
        f"cgscc(devirt<4>(inline,function-attrs,argpromotion,function({','.join(clean_up)},coro-elide),"
        "function-attrs,coro-split)),deadargelim,coro-cleanup,function(lower-constant-intrinsics),globalopt,"
        "globaldce,elim-avail-extern,rpo-function-attrs"
    )


# `light` touches no loop, so each function's own list may still leave any loop pass out.
EARLY_PIPELINES = {"light": _inlining_with(_LIGHT), "stock": _inlining_with((*SCALAR, *LOOPS, *REDUNDANCY))}

# These two start from all of -O3, and leave every function but the hot ones exactly so. No check can fail on those.
COMPILERS_OWN, SECOND_ROUND = "compiler's", "second round"
_INLINING_AGAIN = f"{ANALYSES},function(invalidate<aa>),cgscc(devirt<4>(inline,function({','.join(_LIGHT)}))),globaldce"


def after_the_compiler(name: str, counted: bool) -> str:
    """Return the early pipeline of one of those two. Counts that come after inlining are those of each copy."""
    if name == COMPILERS_OWN:
        return USE_COUNTS * counted
    return f"{USE_COUNTS},pgo-icall-prom," * counted + _INLINING_AGAIN
