"""Reading cargo's and rustc's commands, and Rust's symbols."""

import pytest

from passopt.launcher.cargo.command import CargoLine
from passopt.launcher.cargo.exclusions import matches
from passopt.launcher.cargo.linking import words_in
from passopt.launcher.cargo.rustc_call import RustcCall

METHOD = "_ZN6sensor3bus12Spi$LT$T$GT$5delay17h0123456789abcdefE"
TRAIT_METHOD = "_ZN55_$LT$sensor..bus..Spi$u20$as$u20$core..fmt..Display$GT$3fmt17h0123456789abcdefE.llvm.42"
V0_METHOD = "_RNvMsa_NtCsgEmfK2I1SDS_4core3fmtNtB5_9Formatter3pad"


@pytest.mark.parametrize(
    ("symbol", "matching", "others"),
    [
        (METHOD, "sensor::bus::Spi::delay crate::bus Spi::delay() Spi<u8>::delay del* sensor", "del bus::delay Sp"),
        (TRAIT_METHOD, "sensor::bus::Spi::fmt Spi Display::fmt core::fmt::Display", "Debug::fmt sensor::fmt"),
        (V0_METHOD, f"core::fmt::Formatter::pad Formatter core::fmt {V0_METHOD}", "core::pad pad_integral"),
        ("SysTick", "SysTick board::SysTick Sys*", "Tick"),
    ],
)
def test_an_exclusion_names_whole_segments_of_a_path(symbol, matching, others):
    assert [each for each in f"{matching} {others}".split() if matches(each, symbol)] == matching.split()


@pytest.mark.parametrize(
    ("line", "profiles"),
    [
        ("build", "dev"),
        ("+stable --config a=1 b -vr", "release"),
        ("build --profile=tiny", "tiny"),
        ("run -- --release", "dev"),
        ("install --path .", "release"),
        ("fmt", ""),
    ],
)
def test_the_profile_is_read_from_the_command(line, profiles):
    assert CargoLine.of(line.split()).profiles == set(profiles.split())


def test_the_last_level_counts_in_any_spelling_and_in_a_file_of_arguments(tmp_path):
    (file := tmp_path / "my words").write_text("--crate-name\nx\n-C\nopt-level=3\n--codegen=opt_level=z\n")
    assert RustcCall(["rustc", f"@{file}"]).level == "-Oz"
    assert RustcCall(["rustc", f"@{file}", "-O"]).level is None


@pytest.mark.parametrize("option", ["instrument-coverage", "profile-use=a", "linker-plugin-lto", "passes=gvn"])
def test_a_program_with_another_pipeline_is_declined(option):
    assert option.partition("=")[0] in RustcCall(["rustc", "--crate-type=bin", f"-C{option}"]).reason_to_decline


def test_a_printed_link_command_is_read_with_no_shell():
    printed = rb'LC_ALL="C" "cc" "a \"b\"\\$x.o" "caf\u{e9}\xff"'
    assert words_in(printed) == ["env", "LC_ALL=C", "cc", 'a "b"\\$x.o', "café\udcff"]
