from pathlib import Path

import pytest

from passopt import Options, optimise_module
from passopt.objectives.size import SizeObjective
from passopt.plans.exclusions import FilePatterns, FunctionPatterns, can_name_a_function, idle_file_patterns
from passopt.search.options import SearchOptions

TEMPLATE = "_ZN3aes7encryptILi128EEEiPKi"  # int aes::encrypt<128>(int const*)
MEMBER = "_ZN4RingIiE4pushEi"  # Ring<int>::push(int)
HIDDEN = "_ZN12_GLOBAL__N_14waitEv"  # (anonymous namespace)::wait()


@pytest.mark.parametrize(
    ("symbol", "patterns", "others"),
    [
        ("wait", ["wa?t", " wait ", "wait()", "wait (int)", "static void *wait(int n);", "::wait"], ["Wait", "wai"]),
        (TEMPLATE, [TEMPLATE, "_ZN3aes*", "aes::encrypt", "aes::*", "aes::encrypt()", "*encrypt<128>"], ["aes::enc"]),
        (MEMBER, ["Ring::push", "Ring<int>::push", "Ring::push(int)"], ["Ring<char>::push", "Ring::push(char)"]),
        (HIDDEN, ["wait", "(anonymous namespace)::wait"], ["wait(int)"]),
        ("_ZN3BigixEi", ["Big::operator[]", "Big::operator*"], ["Big::operator()"]),
    ],
)
def test_a_function_is_matched_however_it_is_written(symbol, patterns, others):
    assert [each for each in (*patterns, *others) if FunctionPatterns([each])(symbol)] == patterns
    assert all(map(can_name_a_function, patterns))


def test_what_cannot_be_a_functions_name_is_known():
    assert not any(map(can_name_a_function, ["", " ", "a, b", "crypto/", "aes.c", "!wait", "^wait$", "a|b"]))


def test_a_file_is_matched_by_its_path_its_name_or_as_git_would(tmp_path):
    patterns = ["crypto", "/crypto/", "crypto/**/*.c", "**/aes.c", "./crypto/ ", "crypto\\aes.c", "[^b]es.c", "c*.c"]
    others = ["/aes.c", "Crypto", "", "crypto/*/aes.c", "[", "\\"]
    assert [
        each for each in (*patterns, *others) if FilePatterns([each], tmp_path)(tmp_path / "crypto/aes.c")
    ] == patterns


def test_a_pattern_that_matches_no_source_is_found(tmp_path):
    (tmp_path / "crypto").mkdir()
    for name in ("aes.c", "aes.h"):
        Path(tmp_path, "crypto", name).touch()
    assert idle_file_patterns(["crypto/", "cyrpto/", "aes.h", "../absent"], tmp_path) == [
        "cyrpto/",
        "aes.h",
        "../absent",
    ]


def test_an_exclusion_follows_pointers_and_aliases(rig):
    code = """
        void pin(int);
        __attribute__((noinline)) static void tick(int n) { pin(n); pin(n * 7); }
        static void délai(void (*step)(int), int n) { while (n--) step(n); }
        static void with(void (*wait)(void (*)(int), int), int n) { pin(1); wait(tick, n); }
        void pulse(int n) { with(délai, n); }
        void blink(void) { pin(2); }
        void flash(void) __attribute__((alias("blink")));
        void other(void) { pin(3); }"""
    unit = rig.unit(code)
    assert SizeObjective(unit, rig.pool, SearchOptions(excluded=FunctionPatterns(["délai"]))).frozen == {
        "délai",
        "pulse",
        "tick",
    }
    assert SizeObjective(unit, rig.pool, SearchOptions(excluded=FunctionPatterns(["flash"]))).frozen == {"blink"}


def test_infer_names_an_exclusion_that_matched_nothing():
    with pytest.warns(UserWarning) as said:
        optimise_module("define void @f() { ret void }", options=Options(exclude=["f", "g"], effort="fast", jobs=1))
    assert [str(each.message) for each in said] == ["the exclusion 'g' matches no function"]
