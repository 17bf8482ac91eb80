"""The checker is given two objects from slightly different sources, so each test controls just what differs."""

import pytest

from passopt.checks.checker import Checker
from passopt.checks.flaw import Rules
from passopt.compiler.invocation import run_compiler
from passopt.objects.object_file import read_object

TARGETS = {
    "x86-64": ["--target=x86_64-linux-gnu"],
    "thumb2": ["--target=thumbv7em-none-eabi", "-mcpu=cortex-m4"],
    "aarch64": ["--target=aarch64-none-elf"],
    "riscv32": ["--target=riscv32-unknown-elf", "-march=rv32imac"],
}
X86, THUMB, RISCV = TARGETS["x86-64"], TARGETS["thumb2"], TARGETS["riscv32"]
WASM = ["--target=wasm32-wasip1", "-mtail-call"]
SECTIONS = ["-ffunction-sections", "-fdata-sections"]
PRELUDE = """#define APART __attribute__((noinline))
#define ROOM(n) { char room[n]; __asm__ volatile("" :: "r"(room) : "memory"); }
#define PAD(n) __asm__ volatile(".rept " #n "\\nnop\\n.endr");
"""
every_target = pytest.mark.parametrize("target", [*TARGETS.values(), WASM], ids=[*TARGETS, "wasm32"])


@pytest.fixture
def flaws(toolchain):
    """Compiles `source` with X as each of two texts, and gives the reasons why the second cannot replace the first."""

    def check(source, before, after, *flags, linked=False, language="c", **rules):
        baseline, candidate = (
            read_object(*run_compiler(toolchain.compiler, ["-Oz", "-w", *flags], text.encode(), language))
            for text in (f"{PRELUDE}#define X {each}\n{source}" for each in (before, after))
        )
        checker = Checker(baseline, Rules(secrets=False, **rules))
        assert checker.flaws(baseline, linked) == []
        return [(flaw.reason, sorted(flaw.functions)) for flaw in checker.flaws(candidate, linked)]

    return check


@every_target
@pytest.mark.parametrize("callee", ["walk(n - 1)", "elsewhere(n)", "pointer(n)"])
def test_no_frame_grows_where_a_call_may_recur(flaws, target, callee):
    source = f"void elsewhere(int), (*pointer)(int); void walk(int n) {{ if (n) {{ {callee}; ROOM(X) }} }}"
    [(reason, functions)] = flaws(source, 16, 48, *target)
    assert "may recur" in reason and functions == ["walk"]
    assert flaws(source, 48, 16, *target) == []


@every_target
@pytest.mark.parametrize("call", ["strlen(s)", "isspace(*s)"])
def test_a_frame_that_cannot_recur_grows_by_the_limit_at_most(flaws, target, call):
    source = f"unsigned long strlen(const char *); int isspace(int); int f(char *s) {{ ROOM(X) return {call} + 1; }}"
    assert flaws(source, 160, 208, *target) == []
    assert "more than 64" in flaws(source, 160, 256, *target)[0][0]
    assert flaws(source, 160, 256, *target, frame_growth=128) == []


@every_target
def test_the_limit_holds_for_a_whole_chain_of_calls(flaws, target):
    source = """APART void low(void) { ROOM(X) } APART void middle(void) { low(); ROOM(X) }
        void top(void) { middle(); PAD(1) }"""
    assert flaws(source, 160, 176, *target) == []
    assert flaws(source, 160, 208, *target) == [
        ("the stack frames from middle down grow by more than 64 bytes", ["middle"])
    ]


@every_target
def test_a_function_that_is_no_longer_inlined_counts_in_its_callers_depth(flaws, target):
    source = "void out(int); static X void part(int n) { out(n); PAD(1) } void f(int n) { part(n); PAD(1) }"
    [(reason, functions)] = flaws(source, "inline __attribute__((always_inline))", "APART", *target)
    assert "may recur" in reason and functions == ["f"]


@every_target
@pytest.mark.parametrize("callee", ["next", "pointer"])
def test_a_tail_call_stays_a_jump_though_the_function_also_calls_it(flaws, target, callee):
    source = f"int next(int), (*pointer)(int); X int step(int n) {{ return {callee}({callee}(n) + 1); }}"
    reasons = [reason for reason, _ in flaws(source, "", "__attribute__((disable_tail_calls))", *target)]
    assert any("where the baseline jumps to it" in reason for reason in reasons)


def test_a_loop_does_not_become_recursion_again(flaws):
    source = "extern volatile int v; X void count(int n) { if (n) { v = n; count(n - 1); } }"
    assert "calls itself" in flaws(source, "", "__attribute__((disable_tail_calls))", *X86)[-1][0]


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_a_table_stays_out_of_ram_and_its_user_is_named(flaws, target):
    source = (
        "static X int table[64] = {1, 2}; APART const int *get(void) { return table; } int other(void) { return 1; }"
    )
    assert ("it needs 256 more bytes of RAM", ["get"]) in flaws(source, "const", "", *target)


def test_a_candidate_needs_no_new_symbol(flaws):
    source = "void g(void); int h(void) { return 1; } void f(void) { X; }"
    assert ("it needs the symbol g, which the baseline does not", ["f"]) in flaws(source, "", "g()", *X86)
    assert flaws(source, "g()", "", *X86) == []


@pytest.mark.parametrize("change", ["static", "__attribute__((weak))", '__attribute__((visibility("hidden")))'])
def test_a_candidate_changes_no_exported_symbol(flaws, change):
    assert "exported symbol f" in flaws("X void f(void) {}", "", change, *X86)[0][0]


def test_two_exported_functions_keep_two_addresses(flaws):
    reasons = flaws("void f(void) {} X", "void g(void) {}", 'void g(void) __attribute__((alias("f")));', *X86)
    assert "the address of another function" in reasons[0][0]


def test_a_candidate_has_no_new_kind_of_relocation(flaws):
    source = 'extern int v; void f(void) { __asm__ volatile(X ::: "rax"); } void g(void) {}'
    found = flaws(source, '"movabsq $v, %%rax"', '"movl $v, %%eax"', *X86)
    assert found == [("it has a kind of relocation that the baseline lacks", ["f"])]


def test_no_function_moves_to_another_section(flaws):
    found = flaws("X void f(void) {}", "", '__attribute__((section(".text.far")))', *X86)
    assert found == [("it moves f to the section .text.far", ["f"])]


def test_where_sections_are_placed_no_code_moves_between_them(flaws):
    source = "static X void part(void) { PAD(2) } void f(void) { part(); } void g(void) { PAD(1) part(); }"
    texts = "APART", "inline __attribute__((always_inline))"
    assert flaws(source, *texts, *THUMB, *SECTIONS) == []
    for calls in ("-mno-long-calls", "-mlong-calls"):
        assert "sections of their own" in flaws(source, *texts, *THUMB, *SECTIONS, calls, same_calls=True)[0][0]


@every_target
def test_one_exported_function_does_not_pay_for_anothers_gain(flaws, target):
    source = "#define N(n) PAD(n)\nvoid small(void) { N(X) } void large(void) { N(60 - 4 * X) }"
    assert target == WASM or flaws(source, 4, 8, *target, linked=True) == []  # one section, which is kept whole
    found = flaws(source, 4, 8, *target, *SECTIONS, linked=True)
    assert found == [("a program that uses only small might link larger", ["small"])]


def test_two_functions_do_not_both_spend_what_their_shared_callee_saved(flaws):
    source = """#define N(n) PAD(n)
        static APART void shared(void) { N(40 - 3 * X) }
        void a(void) { N(2 * X) shared(); } void b(void) { N(2 * X) shared(); } void unused(void) { N(90 - 9 * X) }"""
    assert "might link larger" in flaws(source, 0, 8, *X86, *SECTIONS, linked=True)[0][0]
    assert flaws(source.replace("40 - 3", "40 - 5"), 0, 8, *X86, *SECTIONS, linked=True) == []


def test_a_function_reaches_no_symbol_that_it_did_not(flaws):
    source = """extern char font[], tone[];
        char *text(void) { return font; } char *t(void) { return tone; } char *beep(void) { X }"""
    assert "only beep" in flaws(source, "PAD(8) return tone;", "return font;", *X86, *SECTIONS, linked=True)[0][0]


def test_unwind_entries_that_the_linker_merges_are_no_gain(flaws):
    source = "static X void part(void) { PAD(5) } void a(void) { part(); } void b(void) { PAD(1) part(); }"
    found = flaws(source, "APART", "inline __attribute__((always_inline))", *THUMB, "-mno-outline", linked=True)
    assert "a link might have grown" in found[0][0]


def test_calls_that_the_linker_shortens_are_no_gain(flaws):
    source = "static APART void part(void) { PAD(1) } void keep(void) { part(); } void f(void) { X }"
    assert "a link might have grown" in flaws(source, "part();", "PAD(1) PAD(1)", *RISCV, linked=True)[0][0]


def test_a_smaller_inline_function_does_not_pay_for_other_code(flaws):
    source = "#define N(n) PAD(n)\ninline APART void shared() { N(40 - 4 * X) } void f() { N(X) shared(); }"
    assert "a link might have grown" in flaws(source, 0, 8, *X86, linked=True, language="c++")[0][0]


def test_an_object_of_more_sections_than_a_symbol_can_number_keeps_its_functions_apart(toolchain):
    filler = "".join(f'.section .s{n},""\n' for n in range(65_300))
    functions = "".join(
        f'.section .text.{n},"ax"\n.type {n},@function\n{n}: {body}\n.size {n},.-{n}\n'
        for n, body in (("f", "ret"), ("g", "nop; ret"))
    )
    built = read_object(*run_compiler(toolchain.compiler, X86, (filler + functions).encode(), "assembler"))
    assert built.functions == {"f": 1, "g": 2}


def test_only_a_build_for_speed_may_group_functions_as_hot_and_cold(flaws):
    assert "moves f" in flaws("X void f(void) {}", "", "__attribute__((hot))", *X86)[0][0]
    assert flaws("X void f(void) {}", "", "__attribute__((hot))", *X86, for_size=False) == []


@every_target
def test_a_loop_does_not_become_a_second_recursive_call(flaws, target):
    source = """struct node { struct node *left, *right; };
        X void walk(struct node *at) { if (at) { walk(at->left); PAD(1) walk(at->right); } }"""
    for calls in ([], ["-mlong-calls"]) if target is THUMB else ([],):
        found = flaws(source, "", "__attribute__((disable_tail_calls))", *target, *calls)
        assert found == [("walk calls itself in more places than in the baseline", ["walk"])]


def test_a_tail_call_is_not_merged_with_a_call(flaws):
    source = "int next(int); int step(int n, int more) { X }"
    texts = "if (more) { PAD(1) return next(n) + more; } return next(n);", "return next(n) + more;"
    assert "where the baseline jumps to it" in flaws(source, *texts, *X86)[0][0]


@pytest.mark.parametrize(
    "hook",
    [
        "__attribute__((weak)) void hook(void) {}",
        'void nothing(void) {} void hook(void) __attribute__((weak, alias("nothing")));',
        'void *best; void *pick(void) { return best; } void hook(void) __attribute__((ifunc("pick")));',
        "\n#define hook puts\n__attribute__((weak)) void hook(void) { hook(); PAD(1) }",
    ],
    ids=["weak", "weak alias", "ifunc", "named as in the C library"],
)
def test_a_function_that_the_program_may_replace_may_call_back(flaws, hook):
    [(reason, functions)] = flaws(hook + "void f(void) { hook(); ROOM(X) }", 16, 48, *X86, "-ffreestanding")
    assert "may recur" in reason and functions == ["f"]


@every_target
def test_no_frame_gets_a_size_that_is_known_only_at_run_time(flaws, target):
    source = "void f(int n) { ROOM(X) }"
    assert flaws(source, 256, "n", *target) == [("the stack frame of f has no fixed size any more", ["f"])]
    assert flaws(source, "n", "n + 1", *target) == []


@pytest.mark.parametrize("linkage", ["static", ""])
def test_a_function_that_is_no_longer_inlined_is_not_lost_behind_a_long_call(flaws, linkage):
    source = f"void out(int); {linkage} X void part(int n) {{ out(n); PAD(1) }} void f(int n) {{ part(n); PAD(1) }}"
    found = flaws(source, "__attribute__((always_inline))", "APART", *THUMB, "-mlong-calls")
    assert ("f takes the address of part where the baseline does not", ["f"]) in found


def test_a_function_that_only_a_table_leads_to_does_not_go_unchecked(flaws):
    source = """static void part(void) { ROOM(900) } static void (*const table[])(void) = {0, part};
        void f(int n, void (*then)(void)) { (X ? table[n] : then)(); }"""
    found = flaws(source, 0, "n", *X86)
    assert ("it keeps part, which cannot be compared with the baseline", ["f", "part"]) in found


def test_a_program_that_uses_one_function_needs_no_more_ram(flaws):
    source = "static char big[900], small[4]; char *a(void) { return X; } char *b(int n) { return n ? big : small; }"
    assert "only a" in flaws(source, "small", "big", *X86, *SECTIONS, linked=True)[0][0]


def test_constants_that_the_linker_merges_are_no_gain(flaws):
    source = "const char *f(void) { X }"
    texts = 'return "a text that other files may have too";', "PAD(9) return 0;"
    assert "a link might have grown" in flaws(source, *texts, *X86, linked=True)[0][0]


@pytest.mark.parametrize(
    ("source", "after", "changed"),
    [
        ("X void g(void); void f(void) { g(); }", '__attribute__((import_module("host")))', "the import g"),
        ("X void g(void); void f(void) { g(); }", '__attribute__((import_name("other")))', "the import g"),
        ("X void g(void); void f(void) { g(); }", "__attribute__((weak))", "the import g"),
        ("X void f(void) {}", '__attribute__((export_name("run")))', "the export run"),
        ("void f(X) {}", "int unused", "the exported symbol f"),
        ("X void f(void) {}", '__attribute__((target("simd128")))', "the features"),
        ("X", '__asm__(".section .custom_section.notes,\\"\\",@\\n.ascii \\"1\\"");', "the section notes"),
    ],
)
def test_a_module_keeps_its_imports_exports_features_and_own_sections(flaws, source, after, changed):
    assert f"it changes {changed}" in [reason for reason, _ in flaws(source, "", after, *WASM)]


def test_constants_take_room_in_the_one_memory_of_a_module(flaws):
    source = "static const int table[X] = {1, 2}; APART const int *get(void) { return table; }"
    assert flaws(source, 4, 8, *WASM) == [("it needs 16 more bytes of RAM", ["get"])]


def test_a_module_does_not_grow_whether_or_not_the_padding_of_its_calls_is_squeezed_out(flaws):
    source = "void g(void); void f(void) { g(); X PAD(1) }"
    assert flaws(source, "PAD(6)", "g();", *WASM, linked=True) == []
    assert "might have grown" in flaws(source, "PAD(4)", "g();", *WASM, linked=True)[0][0]
    assert "might have grown" in flaws(source, "g();", "PAD(4)", *WASM, linked=True)[0][0]


def test_webassembly_that_cannot_be_read_must_stay_as_it_is(flaws):
    source = "void f(void) { PAD(2) X }"
    [(reason, functions)] = flaws(source, "", '__asm__ volatile("i32.const 0\\nif\\nend_if");', *WASM)
    assert "cannot read" in reason and functions == ["f"]
