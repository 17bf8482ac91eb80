"""The allow-list of LLVM passes. No measurement can show a miscompile, so no other pass runs unasked."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping

from passopt.errors import InputError, LimitError

Passes = tuple[str, ...]

MAX_PIPELINE_CHARACTERS = 20_000

INSTCOMBINE = "instcombine<no-verify-fixpoint>"  # without the parameter it aborts when it finds no fixpoint
LICM = "loop-mssa(licm<allowspeculation>)"
CFG = "simplifycfg<switch-range-to-icmp>"
CFG_COMMON = "simplifycfg<switch-range-to-icmp;switch-to-arithmetic;hoist-common-insts;sink-common-insts>"
CFG_LATE = (
    "simplifycfg<forward-switch-cond;switch-range-to-icmp;switch-to-arithmetic;switch-to-lookup;no-keep-loops;"
    "hoist-common-insts;sink-common-insts>"
)
ROTATE = "loop(loop-rotate<no-header-duplication>)"

FUNCTION_PASSES: Passes = (
    # control flow
    "simplifycfg",
    CFG,
    CFG_COMMON,
    CFG_LATE,
    "simplifycfg<hoist-common-insts>",
    "simplifycfg<sink-common-insts>",
    "simplifycfg<no-speculate-blocks;no-simplify-cond-branch>",
    "simplifycfg<no-speculate-blocks;no-keep-loops;hoist-common-insts;sink-common-insts>",
    "simplifycfg<bonus-inst-threshold=4;no-keep-loops>",
    "simplifycfg<switch-to-lookup;no-keep-loops>",
    "jump-threading",
    "correlated-propagation",
    "callsite-splitting",
    "lower-switch",
    "break-crit-edges",
    "tailcallelim",
    # values
    INSTCOMBINE,
    "instsimplify",
    "aggressive-instcombine",
    "reassociate",
    "constraint-elimination",
    "sccp",
    "bdce",
    "adce",
    "float2int",
    "div-rem-pairs",
    "consthoist",
    # redundancy and placement
    "early-cse",
    "early-cse<memssa>",
    "gvn",
    "gvn<no-pre>",
    "gvn<no-pre;no-load-pre>",
    "gvn-hoist",
    "mldst-motion",
    "mldst-motion<split-footer-bb>",
    "sink",
    # memory
    "sroa<modify-cfg>",
    "sroa<preserve-cfg>",
    "mem2reg",
    "reg2mem",
    "memcpyopt",
    "dse",
    "mergeicmps",
    "infer-alignment",
    "slp-vectorizer",
    "vector-combine",
    # loops
    "loop-simplify",
    LICM,
    "loop-mssa(licm<no-allowspeculation>)",
    ROTATE,
    "loop(loop-rotate<header-duplication>)",
    "loop-mssa(loop-instsimplify,loop-simplifycfg)",
    "loop-mssa(simple-loop-unswitch<no-nontrivial;trivial>)",
    "loop(indvars)",
    "loop(loop-idiom)",
    "loop(loop-deletion)",
    "loop(loop-unroll-full)",
    "loop(loop-reduce)",
)

# The further passes of -O3, and other settings of them.
SPEED_PASSES: Passes = (
    "libcalls-shrinkwrap",
    "pgo-memop-opt",
    "move-auto-init",
    "loop-mssa(simple-loop-unswitch<nontrivial;trivial>)",
    "loop-distribute",
    "inject-tli-mappings",
    "loop-vectorize",
    "loop-vectorize<interleave-forced-only>",
    "loop-load-elim",
    "loop-unroll<O3>",
    "loop-unroll<O3;partial;runtime>",
    "alignment-from-assumptions",
    "simplifycfg<switch-range-to-icmp;switch-to-arithmetic;speculate-unpredictables>",
)

# Thresholds of the passes, as `opt` takes them. In a speed policy's list one holds for all of that function's passes.
PASS_OPTIONS: Passes = (
    *(f"-unroll-count={count}" for count in (2, 4, 8)),
    *(f"-unroll-threshold={size}" for size in (0, 100, 1000, 3000)),
    *(f"-unroll-partial-threshold={size}" for size in (0, 100, 300)),
    "-unroll-runtime=false",
    "-unroll-peel-max-count=0",
    *(f"-force-vector-interleave={count}" for count in (1, 2, 4)),
    *(f"-force-vector-width={lanes}" for lanes in (2, 4, 8, 16)),
    "-vectorizer-maximize-bandwidth",
    "-slp-threshold=4",
    *(f"-unswitch-threshold={size}" for size in (0, 400)),
    "-two-entry-phi-node-folding-threshold=16",
    "-phi-node-folding-threshold=8",
    *(f"-jump-threading-threshold={size}" for size in (0, 30)),
    *(f"-rotation-max-header-size={size}" for size in (0, 64)),
    "-disable-licm-promotion",
    "-indvars-widen-indvars=false",
)

# Passes and their options that are kept out, and why. A policy or plan that has one does without it, with a warning.
WITHDRAWN = {
    "newgvn": "it has open miscompiles, after dse for one",
    "gvn-sink": "it has given different results on equal input",
    "mergefunc": "it joins functions that differ in their promises, their type tags or their own address",
    "iroutliner": "it joins code that differs in its promises or its type tags",
    "flatten-cfg": "it miscompiles a || b where b may be poison",
    "separate-const-offset-from-gep": "it miscompiles a narrow index that wraps",
    "slsr": "it reuses a product that may be poison",
    "nary-reassociate": "it is named in an open miscompile",
    "speculative-execution": "it hoists calls with promises that no longer hold",
    "mergereturn": "LLVM has removed it",
    "loop-sink": "with branch counts it moves calls that write memory",
    **dict.fromkeys(("-slp-threshold=-8", "-slp-threshold=-2"), "a negative threshold has open miscompiles"),
    **dict.fromkeys(
        (
            "chr",
            "-two-entry-phi-node-folding-threshold=0",
            "-phi-node-folding-threshold=0",
            "-predictable-branch-threshold=80",
        ),
        "it puts branches where the compiler has selects",
    ),
}

# The function passes of -Oz in order, less those that do nothing at that level.
STOCK_PIECES: dict[str, Passes] = {
    "early": (
        *("sroa<modify-cfg>", "early-cse<memssa>", "jump-threading", "correlated-propagation", CFG, INSTCOMBINE),
        *("aggressive-instcombine", "tailcallelim", CFG, "reassociate", "constraint-elimination"),
    ),
    "loops": (
        *("loop-mssa(loop-instsimplify,loop-simplifycfg)", "loop-mssa(licm<no-allowspeculation>)", ROTATE, LICM),
        *("loop-mssa(simple-loop-unswitch<no-nontrivial;trivial>)", CFG, INSTCOMBINE),
        *("loop(loop-idiom)", "loop(indvars)", "loop(loop-deletion)", "loop(loop-unroll-full)"),
    ),
    "redundancy": ("sroa<modify-cfg>", "vector-combine", "mldst-motion", "gvn", "sccp", "bdce", INSTCOMBINE),
    "clean-up": (
        *("jump-threading", "correlated-propagation", "adce", "memcpyopt", "dse", LICM, CFG_COMMON, INSTCOMBINE),
    ),
    "late": (
        *("float2int", "infer-alignment", CFG_LATE, "slp-vectorizer", "vector-combine", INSTCOMBINE, LICM),
        *("instsimplify", "div-rem-pairs", "tailcallelim", CFG),
    ),
}
STOCK: Passes = tuple(name for phase in STOCK_PIECES.values() for name in phase)

# What -Oz runs ahead of its inliner, less instcombine, whose work no later pass can undo.
# Every try of an inlining override starts from its result.
PREPARE = (
    "forceattrs,inferattrs,coro-early,function(lower-expect,simplifycfg,sroa<modify-cfg>,early-cse),ipsccp,"
    "called-value-propagation,globalopt,function(mem2reg),always-inline"
)

# Lowering that a correct object needs. No plan may drop it.
REQUIRED_PASSES = ("coro-early", "always-inline", "coro-split", "coro-cleanup", "lower-constant-intrinsics")
MODULE_PASSES = frozenset(
    {
        *REQUIRED_PASSES,
        *("forceattrs", "inferattrs", "lower-expect", "ipsccp", "called-value-propagation", "globalopt"),
        *("require<globals-aa>", "invalidate<aa>", "inline", "function-attrs", "argpromotion", "coro-elide"),
        *("deadargelim", "globaldce", "elim-avail-extern", "rpo-function-attrs", "constmerge"),
        "rel-lookup-table-converter",
        *("require<profile-summary>", "pgo-instr-use", "pgo-icall-prom"),
    }
)
_ADAPTORS = ("function(", "cgscc(", "devirt<4>(")

# Parameters that some LLVMs spell in another way. Those that lack the first do what it asks for anyway.
_RESPELT = ((";switch-to-arithmetic", ""), ("<no-pre", "<no-scalar-pre"))
_SPELLINGS = {name: (name, *(name.replace(*way) for way in _RESPELT)) for name in FUNCTION_PASSES + SPEED_PASSES}
_ALLOWED = frozenset(spelling for spellings in _SPELLINGS.values() for spelling in spellings)


def split_pipeline(pipeline: str) -> Passes:
    """Return the top-level elements of text in LLVM's pipeline syntax."""
    if len(pipeline) > MAX_PIPELINE_CHARACTERS:
        raise LimitError(f"a pipeline of {len(pipeline)} characters is past the limit of {MAX_PIPELINE_CHARACTERS}")
    elements, pending = [], ""
    for part in pipeline.split(",") if pipeline else ():
        pending = f"{pending},{part}" if pending else part
        if pending.count("(") == pending.count(")"):
            elements.append(pending)
            pending = ""
    if pending:
        raise InputError(f"unbalanced brackets in the pipeline {pending[:80]!r}")
    return tuple(elements)


def is_listed(name: str) -> bool:
    return name in _ALLOWED


def _other_settings(name: str) -> list[str]:
    """Return the listed spellings of the pass `name`: its own first, then other settings, the most alike first."""

    def bare(text: str) -> str:
        return re.sub("<.*>", "", text)

    def distance(other: str) -> int:
        return len(set(re.split("[<;>]", name)) ^ set(re.split("[<;>]", other)))

    own = [spelling for spellings in _SPELLINGS.values() if name in spellings for spelling in spellings]
    return own + sorted(sorted(other for other in _ALLOWED if bare(other) == bare(name)), key=distance)


def substitutes(accepts: Callable[[str], bool]) -> dict[str, str]:
    """Map each pass that an LLVM rejects to the nearest listed one that it `accepts`, or to "" if there is none.

    Every substitute is listed, so a plan made with one LLVM opens with any other. Needed lowering gets none.
    """
    rejected = {name for name in _ALLOWED | MODULE_PASSES.difference(REQUIRED_PASSES) if not accepts(name)}
    return {name: next((other for other in _other_settings(name) if other not in rejected), "") for name in rejected}


def substituted(pipeline: str, replacements: Mapping[str, str], depth: int = len(_ADAPTORS)) -> str:
    """Return `pipeline` with its passes replaced, less any adaptor that is left empty."""

    def replaced(element: str) -> str:
        if depth and element.startswith(_ADAPTORS) and element.endswith(")"):
            adaptor, _, inside = element[:-1].partition("(")
            return f"{adaptor}({inside})" if (inside := substituted(inside, replacements, depth - 1)) else ""
        return replacements.get(element, element)

    return ",".join(filter(None, map(replaced, split_pipeline(pipeline))))


def without_withdrawn(pipeline: str) -> str:
    """Return a plan's pipeline less its withdrawn passes, with a warning for each."""
    for name in sorted(WITHDRAWN.keys() & set(module_leaves(pipeline))):
        warnings.warn(f"the plan's {name} is left out: {WITHDRAWN[name]}", stacklevel=1)
    return substituted(pipeline, dict.fromkeys(WITHDRAWN, ""))


def check_passes(passes: Passes, also: Collection[str] = WITHDRAWN) -> None:
    """Raise InputError for any pass that is neither listed nor in `also`."""
    for name in passes:
        if not (is_listed(name) or name in also):
            raise InputError(f"the pass {name[:80]!r} is not in the catalogue")


def check_module_passes(passes: Passes) -> None:
    """Raise InputError for any pass that a module pipeline may not hold."""
    check_passes(passes, also={*MODULE_PASSES, *WITHDRAWN})


def module_leaves(pipeline: str, depth: int = len(_ADAPTORS)) -> Passes:
    """Return the passes of a module pipeline, taken out of their adaptors."""
    leaves: list[str] = []
    for element in split_pipeline(pipeline):
        if depth and element.startswith(_ADAPTORS) and element.endswith(")"):
            leaves += module_leaves(element[element.index("(") + 1 : -1], depth - 1)
        else:
            leaves.append(element)
    return tuple(leaves)
