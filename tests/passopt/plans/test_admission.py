import os
import shlex
from dataclasses import replace

import pytest

from passopt.compiler.toolchain import identify
from passopt.objectives.size import SizeObjective
from passopt.plans.admission import is_plainly_understood, reason_not_to_try

CODE = "int table[8], count; int f(int i) { return __atomic_add_fetch(&count, table[i], __ATOMIC_SEQ_CST); }"
THUMB = "--target=thumbv7em-none-eabi"


def reason(rig, *flags):
    return reason_not_to_try(SizeObjective(rig.unit(CODE, *flags), rig.pool))


def wrapped(rig, folder, script):
    path = folder / "clang-wrapper"
    path.write_text(f'#!/bin/sh\n{script}\nexec {shlex.join(rig.compiler.command)} "$@" $more\n')
    path.chmod(0o755)
    return replace(rig, compiler=identify(str(path)))


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("-fsanitize=local-bounds -fsanitize-trap=all", "-fsanitize"),
        (f"{THUMB} -frwpi", "-frwpi"),
        ("-g -gsplit-dwarf", "-split-dwarf"),
        ("-Xclang -fmerge-functions", "mergefunc"),
        ("-Xclang -O1", "-O1"),
        ("-mllvm -enable-tbaa=false", "-enable-tbaa"),
        ("--target=x86_64-linux-gnu -fPIC -mcmodel=medium", "-mcmodel=medium"),
    ],
)
def test_a_config_file_hides_nothing(system_rig, tmp_path, words, named):
    (tmp_path / "board.cfg").write_text(words)
    assert named in reason(system_rig, f"--config={tmp_path}/board.cfg")


def test_the_environment_and_a_wrapper_hide_nothing(system_rig, tmp_path, monkeypatch):
    assert "mergefunc" in reason(wrapped(system_rig, tmp_path, "more='-Xclang -fmerge-functions'"))
    monkeypatch.setenv("CCC_OVERRIDE_OPTIONS", "#+-fropi")
    assert "-fropi" in reason(system_rig, THUMB)


def test_a_setting_that_holds_for_source_alone_is_noticed(system_rig, tmp_path):
    for_source = wrapped(system_rig, tmp_path, 'case "$*" in *"-x c "*) more=-ffunction-sections;; esac')
    assert "a setting is lost" in reason(for_source)
    assert not is_plainly_understood(for_source.unit(CODE))
    assert "a setting is lost" in reason(system_rig, THUMB, "-mthread-model", "single")


def test_rare_options_that_lose_nothing_are_understood(rig):
    assert reason(rig, THUMB, "-mno-outline", "-mexecute-only", "-fstack-size-section") is None
    assert reason(rig, "--target=riscv32-unknown-elf", "-mcmodel=medany") is None


@pytest.mark.parametrize("target", ["x86_64-linux-gnu", "aarch64-linux-gnu", "thumbv6m-none-eabi", "riscv32-none-elf"])
def test_plain_commands_pass_the_checks_that_they_are_spared(rig, target):
    code = """
        struct Guard { ~Guard(); }; enum Colour { red }; extern Colour colour; thread_local int calls; int start();
        static int first = start();
        float f(float a, float b, int *shared) {
            Guard guard; char name[16] = "name"; calls += __atomic_fetch_add(shared, name[start()], 5) + first + colour;
            return a * b + __builtin_sqrtf(a); }"""
    flags = "-g -fPIC -ffunction-sections -fdata-sections -fshort-enums -fstack-protector-strong -ffreestanding -fwrapv"
    unit = rig.unit(code, f"--target={target}", *flags.split(), "-fvisibility=hidden", language="c++")
    assert is_plainly_understood(unit)
    doubted = replace(unit, source_expansion=replace(unit.expansion, wrapped=True))
    assert reason_not_to_try(SizeObjective(doubted, rig.pool)) is None


def test_passopts_own_runs_write_no_side_file(system_rig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "-MD -MF a.d -MJ a.json --serialize-diagnostics a.dia -ftime-trace=a.trace -Xclang -stats-file=a.stats"
    (tmp_path / "board.cfg").write_text(f"{words} -foptimization-record-file=a.yaml -save-temps")
    unit = system_rig.unit(CODE, "--config=./board.cfg", "--write-user-dependencies", "-fproc-stat-report=a.csv")
    assert unit.null_object.functions
    assert os.listdir() == ["board.cfg"]
