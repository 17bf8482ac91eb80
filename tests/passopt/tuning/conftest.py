import os
import subprocess
from contextlib import ExitStack
from dataclasses import replace

import pytest

from passopt.tuning.evaluator import ProgramEvaluator
from passopt.tuning.profilers import open_profiler
from passopt.tuning.workload import Workload

# -O3 does not unroll or interleave these loops, so a count of blocks finds a gain in each.
TWO_LOOPS = """
#include <stdio.h>
#include <stdlib.h>
static unsigned char bytes[4096];
__attribute__((noinline)) static unsigned scan(const volatile unsigned char *from, long turns) {
    unsigned sum = 0;
#pragma clang loop vectorize(disable)
    for (long at = 0; at < turns; at++) sum += from[at & 4095];
    return sum;
}
__attribute__((noinline)) float add(const float *from, int count) {
    float sum = 0;
    for (int at = 0; at < count; at++) sum += from[at];
    return sum;
}
int main(int count, char **words) {
    static float terms[5000];
    long turns = atol(words[1]);
    float sum = 0;
    for (int at = 0; at < 5000; at++) terms[at] = 1.0f / (at + count), bytes[at & 4095] = at * at >> 3;
    for (long done = 0; done < turns; done += 5000) terms[7] += 1, sum += add(terms, 4990 + count);
    printf("%u %a\\n", scan(bytes, turns), sum);
}
"""


@pytest.fixture(scope="session")
def two_loops(tmp_path_factory):
    source = tmp_path_factory.mktemp("two loops é") / "loops.c"
    source.write_text(TWO_LOOPS)
    return Workload(name="loops", sources=(source,), run=("{exe}", "2000000"))


@pytest.fixture(scope="module")
def open_evaluator(toolchain, pool):
    with ExitStack() as stack:

        def opened(workload, profiler="wall", **changes):
            profiler = open_profiler(profiler, toolchain.compiler)
            return stack.enter_context(
                ProgramEvaluator(replace(workload, **changes), toolchain.compiler, pool, profiler)
            )

        yield opened


@pytest.fixture
def script(tmp_path):
    """A shell script that stands where a built program would."""

    def write(name, text):
        path = tmp_path / f"{name}.sh"
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)
        return path

    return write


@pytest.fixture(scope="session")
def output_of():
    return lambda program, *words: subprocess.run([os.fspath(program), *words], capture_output=True, check=True).stdout
