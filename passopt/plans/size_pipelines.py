"""The module-wide pipelines that run before and after each function's own passes."""

from collections.abc import Collection

from passopt.catalogue import CFG, CFG_COMMON, INSTCOMBINE, STOCK_PIECES, Passes

# What -Oz runs ahead of its inliner, less instcombine, whose work no later pass can undo.
# Inlining tries all start from its result.
PREPARE = (
    "forceattrs,inferattrs,coro-early,function(lower-expect,simplifycfg,sroa<modify-cfg>,early-cse),ipsccp,"
    "called-value-propagation,globalopt,function(mem2reg),always-inline"
)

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


def _stage(clean_up: Passes) -> str:
    return (
        "require<globals-aa>,function(invalidate<aa>),"
        f"cgscc(devirt<4>(inline,function-attrs,function({','.join(clean_up)},coro-elide),"
        "function-attrs,coro-split)),deadargelim,coro-cleanup,function(lower-constant-intrinsics),ipsccp,globalopt,"
        "globaldce,elim-avail-extern,rpo-function-attrs"
    )


# They differ in the clean-up after each inlining. The less it does, the more is left to each function's own passes.
STAGES = {
    "lean": _stage(_LEAN),
    "medium": _stage(_MEDIUM),
    "stock": _stage(_STOCK),
    "light": _stage(_LIGHT),
}


def first_stage_name(functions: Collection[str]) -> str:
    """C++ and Rust are layers of small functions, and the inliner judges them better once they are cleaned up."""
    mangled = sum(name.startswith(("_Z", "_R")) for name in functions)
    return "medium" if 2 * mangled > len(functions) else "lean"


def compilers_way(clean_up: Passes, late: Passes) -> str:
    """Return the compiler's own inlining and function passes, to follow `PREPARE`."""
    return (
        f"function({INSTCOMBINE},{CFG}),require<globals-aa>,function(invalidate<aa>),"
        f"cgscc(devirt<4>(inline,function-attrs,function({','.join(clean_up)},coro-elide),function-attrs,coro-split)),"
        f"function(lower-constant-intrinsics,{','.join(late)})"
    )


# For the functions that a repair puts back.
COMPILERS_WAY = compilers_way(_STOCK, STOCK_PIECES["late"])

_TIDY = "globalopt,globaldce,constmerge,rel-lookup-table-converter"
ENDINGS = {
    "plain": _TIDY,
    "propagate": f"cgscc(function-attrs),ipsccp,deadargelim,{_TIDY}",
    "inline": f"cgscc(inline,function-attrs),deadargelim,function(early-cse,instsimplify),{_TIDY}",
}
DEFAULT_ENDING = "plain"
