set -eu
LC_ALL=C
export LC_ALL

fail() {
    printf '%s: %s\n' "${0##*/}" "$1" >&2
    exit 1
}
absolute() { case $1 in /*) printf %s "$1" ;; *) printf %s "$PWD/$1" ;; esac; }
digest() { sha256sum | { read -r sum _ && echo "$sum"; }; }
check_version() {
    command -v "$1" >/dev/null || fail "there is no $1: install clang and the tools of LLVM $llvm"
    "$1" --version 2>&1 | awk -v wanted="$llvm" '
        match($0, /(clang|LLVM) version [0-9.]+/) && !found { found = substr($0, RSTART, RLENGTH) }
        END { sub(/.* /, "", found); exit found != wanted }' ||
        fail "LLVM has changed: $1 is not version $llvm. Set PASSOPT_CLANG, or make the script again"
}

# begin OUT.o [INPUT] finds the input and the tools.
begin() {
    [ $# -eq 2 ] || { [ $# -eq 1 ] && [ -n "$input" ]; } || {
        echo "usage: sh ${0##*/} $usage" >&2
        exit 2
    }
    output=$(absolute "$1")
    if [ $# -eq 2 ]; then
        case $2 in -* | @*) input=./$2 ;; *) input=$2 ;; esac
    elif [ ! -e "$input" ]; then
        CDPATH='' cd -P "$(dirname "$(absolute "$0")")/$folder" 2>/dev/null || :
    fi
    [ -f "$input" ] || fail "cannot read $input: run the script in the folder where passopt ran"
    [ ! -d "$output" ] && [ -d "${output%/*}/" ] || fail "cannot write $1"
    [ ! "$output" -ef "$input" ] || fail "will not write $1: it is also the input"
    for clang in "${PASSOPT_CLANG:-$compiler}" "clang-${llvm%%.*}" clang; do
        [ -z "${PASSOPT_CLANG:-}" ] && ! command -v "$clang" >/dev/null || break
    done
    check_version "$clang"
    case $clang in */*) clang=$(absolute "$clang") ;; esac
    check_version "${opt=$("$clang" -print-prog-name=opt)}"
    check_version "${readobj=$("$clang" -print-prog-name=llvm-readobj)}"
    scratch=$(mktemp -d 2>/dev/null) || fail "cannot make a folder in ${TMPDIR:-/tmp}"
    scratch=$(absolute "$scratch")
    trap 'rm -rf "$scratch" "$output.$$.partial"' EXIT
    trap 'exit 130' HUP INT TERM
    : >"$scratch/edits" >"$scratch/options"
}
unset opt readobj

# expect FILE DIGEST stops unless the file is what passopt saw.
expect() { [ "$(digest <"$1")" = "$2" ] || fail "the source has changed: $input, or a header of it. Make the script again"; }

# load takes the compiler's bitcode as the module that the steps below work on.
load() {
    "$opt" -discard-value-names -preserve-ll-uselistorder -S "$scratch/module.bc" -o "$scratch/module.ll"
    relocation=$(awk '/^![0-9]+ = ![{]i32 [0-9]+, !"PIC Level"/ { pic = 1 } END { print pic ? "pic" : "static" }' "$scratch/module.ll")
}

# edit ACTION VALUE @NAME... notes a change for the next run of opt.
#   mark ATTRIBUTE     the functions have the attribute for that run
#   set ATTRIBUTE      they have it from then on, unless they have that key already
#   inline @CALLER     their calls in CALLER have alwaysinline from then on
#   keep -             that run may not drop the symbols, nor change their signatures
#   only -             that run leaves all other functions alone
edit() {
    action=$1 value=$2
    shift 2
    for name; do printf '%s\t%s\t%s\n' "$action" "$value" "$name"; done >>"$scratch/edits"
}
edited() {
    UNDO=$scratch/undo awk "$edit_ir" reading=edits "$scratch/edits" reading=first "$scratch/module.ll" \
        reading=second "$scratch/module.ll" >"$scratch/edited.ll"
    mv "$scratch/undo" "$scratch/edits"
}

# run OPTION... runs opt on the module. The marks may clash, so only `save` verifies it.
run() {
    edited
    "$opt" "$@" -relocation-model="$relocation" -codegen-opt-level=2 -disable-verify -disable-auto-upgrade-debug-info \
        -preserve-ll-uselistorder -S -o "$scratch/module.ll" <"$scratch/edited.ll" 2>"$scratch/remarks" ||
        fail "opt failed: $(head -n 1 "$scratch/remarks")"
}

# save [OPTION...] writes the module as bitcode.
save() {
    edited
    "$opt" "$@" -o "$scratch/module.bc" <"$scratch/edited.ll"
}

# code_generator OPTION... sets options for the next compile. They may be too long for a command line.
code_generator() { for option; do printf '%s %s\n' -mllvm "$option"; done >"$scratch/options"; }

# finish DIGEST writes the object, if it has the code and data that passopt checked.
finish() {
    "$readobj" --sections --section-data --section-symbols --section-relocations --expand-relocs \
        "$scratch/out.o" >"$scratch/listing"
    [ "$(awk "$loaded_sections" "$scratch/listing" | digest)" = "$1" ] ||
        fail "the object is not the one that passopt checked, so the source or LLVM has changed. Make the script again"
    if [ -e "$output" ] && [ ! -f "$output" ]; then
        cat "$scratch/out.o" >"$output"
    else
        cat "$scratch/out.o" >"$output.$$.partial"
        mv -f "$output.$$.partial" "$output"
    fi
}
