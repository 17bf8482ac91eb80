"""What the options on clang's `-cc1` line mean to passopt."""

import re

from passopt.compiler.expansion import Expansion
from passopt.compiler.flags import level_of

_SIZE_LEVELS = ("-Os", "-Oz")
# These instrument the code, run code of their own, or write records that would describe the compiler's object.
_UNSUPPORTED = re.compile(
    r"-(fsanitize(=|-coverage)|fprofile-(instrument|sample|arcs)|f?coverage-(mapping|notes|data)|finstrument-function"
    r"|fxray-instrument|fpass-plugin|(load|plugin|add-plugin|pg)$|fembed-bitcode|ffat-lto|flto|fenable-matrix"
    r"|fmemory-profile|fpseudo-probe|falloc-token|fr[ow]pi$|split-dwarf|record-command-line|dwarf-debug-flags"
    r"|opt-record-file|stack-usage-file|save-temps|disable-llvm-(passes|optzns))"
)
_PROFILE_USE = re.compile(r"-fprofile-instrument-use(-path)?=")
# Workers run IR passes without the user's -mllvm options. These steer only the code generator, or a cost.
_HARMLESS_LLVM_OPTION = re.compile(
    r"--?((x86|arm|aarch64|riscv|mips|ppc)-|(enable-|disable-)?(machine|misched|post-|global-merge|linkonceodr-outl)"
    r"|(enable-|disable-)?(tail-(merge|dup)|shrink-wrap|ext-tsp|block-placement|phi-elim|lsr|branch-fold)|align-all-"
    r"|(min|max|optsize)-jump-table|regalloc|split-spill|inline\w*-threshold|unroll-|dwarf|generate-(arange|type-units)"
    r"|treat-scalable-fixed|trap-unreachable)"
)
# Plain options end up in the IR, or mean the same for IR as for source. They leave the pipeline stock.
_PLAIN_WITH_VALUE = frozenset(
    """-triple -target-cpu -tune-cpu -target-feature -target-abi -mfloat-abi -mrelocation-model -pic-level
    -msmall-data-limit -main-file-name -resource-dir -ferror-limit -stack-protector -stack-protector-buffer-size -D -U
    -I -include -imacros -isystem -iquote -idirafter -isysroot -internal-isystem -internal-externc-isystem -MT
    -dependency-file -dumpdir -o -x""".split()
)
_PLAIN = re.compile(
    r"-(O[23sz]|emit-obj|disable-(free|llvm-verifier|red-zone)|clear-ast-before-backend|discard-value-names|[DUIW].*|w"
    r"|pedantic(-errors)?|std=.*|pthread|sys-header-deps|MP|nostd(systeminc|inc\+\+)|nobuiltininc|pic-is-pie"
    r"|relaxed-aliasing|vectorize-(loops|slp)|enable-tlsdesc|m(frame-pointer=.*|constructor-aliases|soft-float)"
    r"|debug-info-kind=.*|dwarf-version=\d|debugger-tuning=gdb|gkey-instructions"
    r"|f(addrsig|dwarf2-cfi-asm|(function|data)-sections|fp-contract=on|math-errno|freestanding|short-enums|wrapv"
    r"|unwind-tables=\d|gnuc-version=.*|half-no-semantic-interposition|skip-odr-check-in-gmf|deprecated-macro"
    r"|(cxx-)?exceptions|visibility(=.*|-inlines-hidden)|(debug|coverage)-compilation-dir=.*|\w+-prefix-map=.*"
    r"|unroll-loops|(no-)?color-diagnostics|message-length=\d+"
    r"|no-(builtin.*|rounding-math|rtti|signed-char|threadsafe-statics|use-cxa-atexit|(caret-diagnostics|spell-checking))))"
)
_FRONT_END_ONLY = re.compile(r"-([DUIW].*|std=.*|sys-header-deps|MP|f(deprecated-macro|(cxx-)?exceptions))")
_ASSEMBLER_SIDE_FILE = re.compile(r"-a[a-z]*=.+|--?MD")


def _options(expansion: Expansion) -> list[str]:
    """Return the words less the input file, and less the plain options that take a value."""
    options, words = [], iter(expansion.words[:-1])
    for word in words:
        if word in _PLAIN_WITH_VALUE:
            next(words, None)
        else:
            options.append(word)
    return options


def is_plain(expansion: Expansion) -> bool:
    """Return whether the command is of a kind that is known to keep the stock pipeline and to pass the null plan."""
    return len(expansion.jobs) == 1 and all(map(_PLAIN.fullmatch, _options(expansion)))


def keeps_options(for_ir: Expansion, for_source: Expansion) -> bool:
    """Return whether a wrapper gives IR the options that it gives source, those of the front end aside."""
    return all(map(_FRONT_END_ONLY.fullmatch, set(_options(for_ir)).symmetric_difference(_options(for_source))))


def unsupported_option(expansion: Expansion, typed_level: str | None, for_speed: bool = False) -> str | None:
    """Return why passopt cannot work under these options, or None if none of them is known to stand in its way."""
    options = (each for each in _options(expansion) if not (for_speed and _PROFILE_USE.match(each)))
    if option := next(filter(_UNSUPPORTED.match, options), None):
        return f"{option.partition('=')[0]} needs the compiler's own pipeline"
    if len(expansion.front_ends) != 1:
        return "the compiler does not expand the command to one compilation"
    if any(_ASSEMBLER_SIDE_FILE.fullmatch(word) for job in expansion.jobs[1:] for word in job):
        return "the assembler writes a file beside the object"
    level = level_of(expansion.words) or "-O0"
    if level == "-O0" or (level in _SIZE_LEVELS) != (typed_level in _SIZE_LEVELS):
        return f"the compiler takes the command for {level}"
    for option in expansion.values("-mllvm") + expansion.values("-mllvm="):
        if not _HARMLESS_LLVM_OPTION.match(option):
            return f"-mllvm {option.partition('=')[0]} needs the compiler's own pipeline"
    # Passes that run through LLVM's C API know neither model, and may assume that any address is within 2 GiB.
    relocation, model = expansion.values("-mrelocation-model")[-1:], expansion.values("-mcmodel=")[-1:]
    if relocation not in ([], ["static"], ["pic"]):
        return f"the relocation model {relocation[0]} needs the compiler's own pipeline"
    if relocation != ["static"] and model in (["medium"], ["large"]):
        return f"position-independent code with -mcmodel={model[0]} needs the compiler's own pipeline"
    return None
