"""The checker is given two objects from slightly different sources, so each test controls just what differs."""

from functools import cache

import pytest

from passopt.checks.checker import Checker
from passopt.checks.flaw import Rules
from passopt.checks.machine.code import Code
from passopt.checks.pairs import Pair, Program
from passopt.checks.secrets import secret_flaw
from passopt.compiler.invocation import run_compiler
from passopt.objects.object_file import read_object

TARGETS = {
    "x86-64": "--target=x86_64-linux-gnu -fno-pic",
    "x86-64 pic": "--target=x86_64-linux-gnu -fPIC -ffunction-sections -g -march=x86-64-v3",
    "i386": "--target=i686-linux-gnu -fno-pic",
    "i386 pic": "--target=i686-linux-gnu -fPIC -ffunction-sections",
    "cortex-m0": "--target=thumbv6m-none-eabi -mcpu=cortex-m0",
    "cortex-m4": "--target=thumbv7em-none-eabi -mcpu=cortex-m4 -mfloat-abi=soft -ffunction-sections",
    "cortex-m4f": "--target=thumbv7em-none-eabihf -mcpu=cortex-m4",
    "arm": "--target=armv7a-linux-gnueabihf -marm -fPIC",
    "aarch64": "--target=aarch64-linux-gnu -fPIC",
    "riscv32": "--target=riscv32-unknown-elf -march=rv32imac -msave-restore",
    "riscv32 zcmp": "--target=riscv32-unknown-elf -march=rv32imac_zcmp -ffunction-sections",
    "riscv64": "--target=riscv64-linux-gnu -march=rv64gc -fPIC -g",
    "wasm32": "--target=wasm32-wasip1",
    "wasm32 mvp pic": "--target=wasm32-unknown-emscripten -mcpu=mvp -mnontrapping-fptoint -fPIC -g",
    "wasm32 simd": "--target=wasm32-wasip1 -msimd128 -mtail-call -matomics",
}
PRELUDE = """
typedef unsigned u32; typedef __SIZE_TYPE__ size;
void *memset(void *, int, size), *malloc(size), free(void *), fill(void *), use(void *), done(void);
u32 secret(void), public(void);
struct state { u32 ready, bit, key[16]; unsigned char verbose, sign; struct state *next; u32 *words; };
#define APART __attribute__((noinline))
#define INLINE inline __attribute__((always_inline))
#define BRANCH(condition) if (condition) __asm__ volatile("nop");
#define MASK(value) __asm__ volatile("" :: "r"(-((value) & 1)));
#define KEEP(pointer) __asm__ volatile("" :: "r"(pointer) : "memory");
#define CLEAR(pointer, bytes) { memset(pointer, 0, bytes); KEEP(pointer) }
#define LOOP(pointer, bytes) for (size i = 0; i < bytes; i++) ((volatile char *)pointer)[i] = 0;
#define STORE(pointer) *(volatile u32 *)(pointer) = 0;
#ifdef CANDIDATE
#define X(before, after) after
#else
#define X(before, after) before
#endif
#define LEAK(value) X(MASK(value), BRANCH((value) & 1))
#define DROP(code) X(code, )
"""

# In each, the candidate branches on a secret. Most also drop another branch, so that their number stays the same.
BRANCHES = {
    "argument": "void NAME(u32 n, u32 key) { DROP(BRANCH(n)) LEAK(key) }",
    "stack_argument": """void NAME(int a, int b, int c, int d, int e, int f, int g, int h, u32 n, u32 key) {
        done(); DROP(BRANCH(n)) LEAK(key) done(); }""",
    "float": "void NAME(u32 n, float key) { DROP(BRANCH(n)) X(MASK((u32)key), BRANCH(key > 2)) }",
    "field": "void NAME(struct state *s) { DROP(BRANCH(s->ready)) LEAK(s->bit) }",
    "neighbouring_byte": "void NAME(struct state *s) { DROP(BRANCH(s->verbose)) LEAK(s->sign) }",
    "array_field": "void NAME(struct state *s) { DROP(BRANCH(s->ready)) for (int i = 0; i < 16; i++) LEAK(s->key[i]) }",
    "behind_a_field": "void NAME(struct state *s) { DROP(BRANCH(s->words)) LEAK(*s->words) }",
    "global": "u32 NAME_key; void NAME(u32 n) { DROP(BRANCH(n)) LEAK(NAME_key) }",
    "stack_array": "void NAME(u32 n) { u32 key[4]; fill(key); DROP(BRANCH(n)) LEAK(key[2]) }",
    "byte_on_the_stack": """void NAME(u32 n, u32 key) { volatile union { u32 all; char part[4]; } u;
        u.all = n; DROP(BRANCH(n)) u.part[1] = key; X(MASK(u.all), BRANCH(u.all & 256)) }""",
    "result": "void NAME(void) { u32 n = public(), key = secret(); DROP(BRANCH(n)) LEAK(key) }",
    "across_a_call": "void NAME(u32 n, u32 key) { DROP(BRANCH(n)) done(); LEAK(key >> 9) done(); }",
    "product": "void NAME(u32 n, u32 key) { DROP(BRANCH(n)) LEAK((u32)((unsigned long long)key * 0x9e3779b9 >> 32)) }",
    "validated_once": "void NAME(u32 n, u32 key) { BRANCH(key == 77) DROP(BRANCH(n)) LEAK(key) }",
    "field_validated_once": "void NAME(struct state *s) { BRANCH(s->bit == 77) DROP(BRANCH(s->ready)) LEAK(s->bit) }",
    "result_validated_once": """void NAME(void) { u32 n = public(), key = secret();
        BRANCH(key == 77) DROP(BRANCH(n)) LEAK(key) }""",
    "early_exit": """void NAME(u32 *tag, u32 *guess, u32 n) {
        DROP(BRANCH(n)) u32 low = tag[0] ^ guess[0], high = tag[1] ^ guess[1];
        X(u32 any = low | high; __asm__("" : "+r"(any)); BRANCH(any), BRANCH(low) BRANCH(high)) }""",
    "early_exit_on_fields": """void NAME(struct state *s) { BRANCH(s->ready) DROP(BRANCH(s->ready == 9))
        X(u32 any = s->key[0] | s->key[1]; __asm__("" : "+r"(any)); BRANCH(any),
          BRANCH(s->key[0]) BRANCH(s->key[1])) }""",
    "helper": """static X(INLINE, APART) void NAME_part(u32 *key) { LEAK(*key) }
        void NAME(struct state *s) { DROP(BRANCH(s->ready)) NAME_part(&s->bit); }""",
    "helper_result": """static X(APART, INLINE) u32 NAME_part(u32 *key) { return *key * 3; }
        void NAME(struct state *s) { DROP(BRANCH(s->ready)) LEAK(NAME_part(&s->bit)) }""",
    "case": """void NAME(u32 n, u32 m, u32 key) { DROP(BRANCH(m)) switch (n) { case 0: done(); case 1: public(); break;
        case 2: LEAK(key) case 3: secret(); break; case 4: use(0); break; case 5: fill(0); case 6: done(); } }""",
}
# In each, the candidate leaves a secret behind.
WIPES = {
    **{
        f"{length}_bytes": f"void NAME(void) {{ char key[{length}]; fill(key); DROP(CLEAR(key, {length})) }}"
        for length in (1, 8, 32, 5000)
    },
    "half": "void NAME(void) { u32 key[64]; fill(key); CLEAR(key, X(256, 128)) }",
    "loop": "void NAME(void) { u32 key[8]; fill(key); DROP(LOOP(key, 32)) }",
    "one_of_two_loops": "void NAME(void) { u32 a[8], b[8]; fill(a); fill(b); LOOP(a, 32) DROP(LOOP(b, 32)) }",
    "variable_length": "void NAME(size n) { char key[n]; fill(key); DROP(CLEAR(key, n)) }",
    "used_part": "void NAME(size n) { u32 key[64], m; fill(key); fill(&m); DROP(CLEAR(key, n)) MASK(m) }",
    "before_a_loop": """void NAME(size n) { u32 key[8], out[8]; fill(key); fill(out); DROP(LOOP(key, 32))
        while (n--) MASK(out[n]) }""",
    "copied_in": "void NAME(struct state *from) { struct state s = *from; KEEP(&s) DROP(CLEAR(s.key + 8, 32)) }",
    "ninth_argument": """void NAME_last(int, int, int, int, int, int, int, int, int, void *);
        void NAME(void) { u32 key[8]; NAME_last(1, 2, 3, 4, 5, 6, 7, 8, 9, key); DROP(CLEAR(key, 32)) }""",
    "before_a_call": "void NAME(void) { u32 key[2]; fill(key); DROP(CLEAR(key, 8)) done(); }",
    "beside_a_buffer": """void NAME(void) { u32 a[8], key[8], b[8]; fill(a); fill(key); fill(b);
        DROP(CLEAR(key, 32)) use(a); use(b); }""",
    "initialised": "void NAME(void) { u32 a[8]; fill(a); u32 key[8] = {0}; fill(key); DROP(CLEAR(key, 32)) }",
    "one_path": """void NAME(int n) { u32 key[8]; fill(key);
        if (n) { done(); DROP(CLEAR(key, 32)) secret(); } else { public(); CLEAR(key, 32) done(); } }""",
    "read_back": "void NAME(void) { u32 key[16]; fill(key); CLEAR(key, X(64, 4)) MASK(*(volatile u32 *)key) }",
    "before_free": "void NAME(u32 *key) { DROP(CLEAR(key, 32)) free(key); }",
    "own_block": "void NAME(size n) { char *p = malloc(n); fill(p); DROP(LOOP(p, n)) done(); free(p); done(); }",
    "field_before_free": "void NAME(struct state *s) { DROP(STORE(&s->bit)) free(s->words); free(s); }",
    "block_of_a_field": "void NAME(struct state *s) { DROP(CLEAR(s->words, 64)) free(s->words); s->words = 0; }",
    "before_delete": """void NAME_delete(void *, size) __asm__("_ZdlPvm");
        void NAME(struct state *s) { DROP(CLEAR(s->key, 64)) NAME_delete(s, sizeof *s); }""",
    "in_a_callee": """static APART void NAME_part(struct state *s) { CLEAR(s->key, 64) }
        void NAME(void) { struct state s; fill(&s); DROP(NAME_part(&s);) }""",
    "one_of_two_calls": """static APART void NAME_part(u32 *key) { CLEAR(key, 32) }
        void NAME(void) { u32 a[8], b[8]; fill(a); fill(b); NAME_part(a); DROP(NAME_part(b);) }""",
}
# In each, the candidate differs and gives nothing away.
HARMLESS = {
    "fewer_branches": "void NAME(u32 key) { X(BRANCH(key & 1), MASK(key)) }",
    "other_order": "void NAME(struct state *s, u32 n) { X(BRANCH(n) BRANCH(s->bit), BRANCH(s->bit) BRANCH(n)) }",
    "narrower_load": "void NAME(struct state *s) { BRANCH(X(s->bit & 256, ((volatile char *)&s->bit)[1])) }",
    "counted_loop": "void NAME(u32 key) { X(MASK(key), for (int i = 0; i < 99; i++) MASK(key)) }",
    "helper_kept_apart": """static X(INLINE, APART) u32 NAME_part(u32 *p, u32 n) { BRANCH(*p) BRANCH(n) return p[1]; }
        void NAME(u32 n, struct state *s) { BRANCH(NAME_part(s->key + 3, n)) }""",
    "helper_given_a_local": """static X(INLINE, APART) void NAME_part(volatile u32 *p) { BRANCH(p[1]) }
        void NAME(u32 n) { volatile u32 local[2]; local[1] = n; NAME_part(local); }""",
    "wipe_in_a_helper": """static X(INLINE, APART) void NAME_part(u32 *key) { CLEAR(key, 64) }
        void NAME(void) { u32 key[16]; fill(key); NAME_part(key); }""",
    "wipe_by_stores": "void NAME(void) { u32 key[2]; fill(key); X(CLEAR(key, 8), STORE(key) STORE(key + 1)) }",
    "initialisation": "void NAME(void) { u32 buffer[16]; DROP(CLEAR(buffer, 64)) fill(buffer); }",
    "address_of_a_global": "u32 NAME_g; void NAME(void) { void *p; fill(&p); DROP(p = &NAME_g; KEEP(&p)) }",
}
CASES = BRANCHES | WIPES | HARMLESS
every_target = pytest.mark.parametrize("target", TARGETS)


@cache
def _objects(compiler, target):
    source = "\n".join(text.replace("NAME", f"f_{name}") for name, text in CASES.items())
    return _compiled(compiler, source, target)


def _compiled(compiler, source, target):
    """Return the baseline and the candidate."""
    source = PRELUDE + source
    flags = ["-Oz", "-w", *TARGETS[target].split()]
    return [read_object(*run_compiler(compiler, flags + more, source.encode(), "c")) for more in ([], ["-DCANDIDATE"])]


@pytest.fixture
def refused(toolchain):
    """Gives the cases in which the check for secrets refuses the candidate."""

    def check(target, **rules):
        baseline, candidate = _objects(toolchain.compiler, target)
        checker, code = Checker(baseline, Rules(**rules)), Code(candidate)
        program = Program(candidate.functions, lambda _: code, checker.origins)
        return {name for name in CASES if secret_flaw(Pair.of(f"f_{name}", program, checker.baseline), checker.rules)}

    return check


@every_target
def test_a_new_branch_on_a_value_is_refused_though_another_has_gone(refused, target):
    assert BRANCHES.keys() - refused(target) == set()


@every_target
def test_code_for_speed_gains_no_branch_on_a_value_either(refused, target):
    assert {name for name in BRANCHES if "validated" not in name} - refused(target, for_size=False) == set()


@every_target
def test_a_lost_wipe_is_refused(refused, target):
    assert WIPES.keys() - refused(target) == set()


@every_target
def test_a_change_that_gives_nothing_away_is_accepted(refused, target):
    assert HARMLESS.keys() & refused(target) == set()


@every_target
def test_an_object_has_no_flaw_beside_itself(toolchain, target):
    for each in _objects(toolchain.compiler, target):
        assert Checker(each, Rules()).flaws(each) == []


def test_code_that_is_declared_to_hold_no_secrets_may_branch_and_leave_data(refused):
    assert refused("x86-64", secrets=False) == set()


def test_code_for_speed_may_repeat_a_branch_but_not_make_one_of_a_select(toolchain):
    source = """void repeated(u32 n) { BRANCH(n == 1) X(, done(); BRANCH(n == 1)) }
        u32 selected(u32 key, u32 a, u32 b) { BRANCH(key == 77)
        X(return key & 1 ? a : b, BRANCH(key & 1) return a); }"""
    baseline, candidate = _compiled(toolchain.compiler, source, "x86-64")
    flaws = Checker(baseline, Rules(for_size=False)).flaws(candidate)
    assert {name for each in flaws if "branches" in each.reason for name in each.functions} == {"selected"}
