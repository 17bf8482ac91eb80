"""The block-count, callgrind and perf profilers, on one program that has all that is hard to attribute."""

import platform
import subprocess
from dataclasses import replace

import pytest

from passopt.errors import InputError, ToolchainError
from passopt.tuning import profilers
from passopt.tuning.block_counts import BlockCountProfiler
from passopt.tuning.callgrind import CallgrindProfiler
from passopt.tuning.profilers import PerfProfiler
from passopt.tuning.program import ELSEWHERE, FunctionId, linked, plain_program
from passopt.tuning.running import RunFailure, Runner
from passopt.tuning.workload import Workload

SPIN = """
__attribute__((noinline)) static unsigned spin(unsigned x, long turns) {
    while (turns--) x = x * x + (x >> 3) + 1;
    return x;
}
"""
MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
unsigned other(long turns);
static char bytes[2][20000];
static int numbers[30];
__attribute__((noinline)) void copy(long times) {
    while (times--) {
        memmove(bytes[times & 1], bytes[~times & 1], 2000 + times % 64);
        __asm__ volatile("" ::: "memory");
    }
}
int compare(const void *a, const void *b) {
    unsigned x = *(const int *)a;
    for (int turn = 0; turn < 500; turn++) x = x * x + 1;
    __asm__ volatile("" :: "r"(x));
    return *(const int *)a - *(const int *)b;
}
__attribute__((noinline)) void sort(void) { qsort(numbers, 30, sizeof *numbers, compare); }
int main(int count, char **words) {
    long turns = atol(words[1]);
    for (int at = 0; at < 30; at++) numbers[at] = at * 7 % 30;
    sort();
    copy(turns / 10);
    printf("%u %u\\n", spin(count, turns), other(4 * turns));
    fflush(stdout);
    if (count > 2) _Exit(0);
    return getenv("BREAK_THE_TEST_PROGRAM") != NULL;
}
"""
LIGHT, HEAVY = FunctionId(0, "spin"), FunctionId(1, "spin")
COPY, SORT, COMPARE = (FunctionId(0, name) for name in ("copy", "sort", "compare"))
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="block counts are for x86-64")


@pytest.fixture(scope="module")
def program(toolchain, tmp_path_factory):
    folder = tmp_path_factory.mktemp("profiled")
    (folder / "main.c").write_text(SPIN + MAIN)
    (folder / "other.c").write_text(SPIN + "unsigned other(long turns) { return spin(turns, turns); }")
    workload = Workload(
        name="two spins",
        sources=(folder / "main.c", folder / "other.c"),
        flags=("-g", "-ffunction-sections", "-fuse-ld=lld", "-Wl,--gc-sections"),
        run=("{exe}", "10000000"),
        short_run=("{exe}", "100000"),
    )
    with plain_program(workload, toolchain.compiler) as built:
        yield built


def runner_for(program, *command):
    return Runner(replace(program.workload, short_run=command or program.workload.short_run), program.executable, True)


@pytest.fixture(scope="module")
def blocks(toolchain):
    return BlockCountProfiler(toolchain.compiler)


@pytest.fixture(scope="module")
def timer(toolchain):
    """The perf profiler on an event that needs no hardware."""
    try:
        return PerfProfiler(toolchain.compiler, event="cpu-clock")
    except ToolchainError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def events(program):
    return CallgrindProfiler(program.compiler).events(program, runner_for(program))


@x86_only
def test_block_counts_keep_static_functions_of_one_name_apart_and_repeat_exactly(program, blocks):
    runner = runner_for(program)
    profile = blocks.profile(program, runner)
    assert profile[HEAVY] == pytest.approx(4 * profile[LIGHT], rel=0.01)
    assert profile[COPY] > 10_000 * 2000 / 64  # no processor moves more bytes in a cycle
    assert blocks.profile(program, runner) == profile


@x86_only
def test_block_counts_add_up_every_run_that_the_command_makes(program, blocks):
    once = blocks.profile(program, runner_for(program))
    twice = blocks.profile(program, runner_for(program, "sh", "-c", "{exe} 100000 && {exe} 100000"))
    assert twice == pytest.approx({function: 2 * cost for function, cost in once.items()})


@x86_only
def test_a_program_that_skips_its_exit_handlers_is_not_taken_to_cost_nothing(program, blocks):
    with pytest.raises(InputError, match="left no block counts"):
        blocks.profile(program, runner_for(program, "{exe}", "10", "quit"))


def test_block_counts_refuse_another_processor(toolchain, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(ToolchainError, match="x86-64 code only, not aarch64"):
        BlockCountProfiler(toolchain.compiler)


def test_callgrind_keeps_static_functions_of_one_name_apart(events):
    assert events[HEAVY].instructions == pytest.approx(4 * events[LIGHT].instructions, rel=0.01)
    assert 3 * 100_000 < events[LIGHT].instructions < 8 * 100_000


def test_callgrind_charges_a_library_call_to_its_caller_but_not_the_calls_back(events):
    assert events[COPY].instructions > 10_000 * 2000 / 32
    assert 1000 < events[SORT].instructions < events[COMPARE].instructions / 5
    assert events[ELSEWHERE].instructions < events[LIGHT].instructions  # loading the program


def test_callgrinds_cost_adds_mispredictions_and_misses_to_instructions(events):
    assert min(events[SORT]) > 0
    assert events[SORT].cost > events[SORT].instructions


def test_callgrind_follows_a_shell_and_leaves_out_the_shells_own_work(program, events):
    runner = runner_for(program, "sh", "-c", "{exe} 100000; true")
    profile = CallgrindProfiler(program.compiler).profile(program, runner)
    assert profile[HEAVY] == pytest.approx(events[HEAVY].cost, rel=0.001)
    assert profile[ELSEWHERE] == pytest.approx(events[ELSEWHERE].cost, rel=0.1)


@pytest.mark.parametrize("link_flags", [(), ("-no-pie",)])
def test_perf_finds_each_static_function_and_the_caller_of_a_library(program, timer, link_flags):
    with linked(program.workload, program.compiler, program.parts, link_flags) as built:
        profile = timer.profile(built, Runner(built.workload, built.executable))
    assert profile[HEAVY] > profile[LIGHT] > 0
    assert profile[COPY] > profile.get(ELSEWHERE, 0)


def test_perf_takes_hardware_cycles_or_says_that_there_are_none(toolchain, timer):
    counted = subprocess.run(["perf", "stat", "-e", "cycles:u", "true"], capture_output=True, text=True).stderr
    if "<not supported>" in counted:
        with pytest.raises(ToolchainError, match="no hardware counter of cycles"):
            PerfProfiler(toolchain.compiler)
    else:
        assert PerfProfiler(toolchain.compiler).noisy


@pytest.mark.parametrize("kind", [pytest.param("blocks", marks=x86_only), "timer"])
def test_a_run_that_fails_gives_no_profile(program, kind, request, monkeypatch):
    profiler, runner = request.getfixturevalue(kind), runner_for(program)
    monkeypatch.setenv("BREAK_THE_TEST_PROGRAM", "1")
    with pytest.raises(RunFailure, match="status 1"):
        profiler.profile(program, runner)


@pytest.mark.parametrize(("kind", "package"), [(CallgrindProfiler, "valgrind"), (PerfProfiler, "linux-perf")])
def test_a_missing_tool_names_its_package(toolchain, monkeypatch, tmp_path, kind, package):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolchainError, match=f"apt install {package}"):
        kind(toolchain.compiler)


@pytest.mark.parametrize("base", [0, 0x55D0_0000_0000])
def test_perfs_frames_may_be_offsets_or_run_time_addresses(base):
    script = (
        "PERF_RECORD_MMAP2 7/7: [0x55d000001000(0x2000) @ 0x1000 fe:00 25 9]: r-xp /my tmp/program\n"
        f"   500 \n\t 7f0000001234 (/lib/libc.so.6)\n\t {base + 0x1150:x} (/my tmp/program)\n\n"
        "PERF_RECORD_MMAP2 7/7: [0x7f1000000000(0x2000) @ 0 00:00 0 0]: rw-p //anon\n"
        f"   250 \n\t {base + 0x2010:x} (/my tmp/program)\n\n"
    )
    assert profilers._stacks(script, "/my tmp/program") == [(500, [0x1150]), (250, [0x2010])]
