"""The code that drills compile, and the episodes that they play."""

import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cli.drills.rig import Rig
from env_service.client import Client, StepResult

_SHAPES = (
    "int f{0}(int *p, int n) {{ int s = {0}; while (n--) s += *p++; return s; }}",
    "int f{0}(int a, int b) {{ return a > {0} ? a * b : b - {0}; }}",
    "void f{0}(char *p) {{ while (*p) *p++ ^= {0}; }}",
    "int f{0}(int *p) {{ if (!p) return {0}; p[1] = p[0] + p[2]; return p[{0}]; }}",
)

_COLLATZ = "(int n) { int count = 0; for (; n != 1; count++) n = n % 2 ? 3 * n + 1 : n / 2; return count; }"
_LONG_SUM = "() { int s = 0; for (int i = 0; i < 200000; i++) s ^= i; return s; }"

# Three of its functions are equal, so merging them gains whatever the policy is.
PROGRAM = f"""int printf(const char *, ...);
volatile int start = 27;
__attribute__((noinline)) static int first{_COLLATZ}
__attribute__((noinline)) static int second{_COLLATZ}
__attribute__((noinline)) static int third{_COLLATZ}
static int twice(int x) {{ return x + x; }}
int main(void) {{ printf("%d %d %d", first(start), second(twice(start)), third(twice(start + 5))); }}
"""
PROGRAM_OUTPUT = b"111 112 6"
# C++ that keeps clang busy for minutes, in little memory.
SLOW_SOURCE = "".join(f"constexpr int f{n}{_LONG_SUM} static_assert(!f{n}());\n" for n in range(2000))


def small_functions(count: int) -> str:
    return "".join(_SHAPES[number % len(_SHAPES)].format(number + 3) + "\n" for number in range(count))


def corpus_of(rig: Rig) -> Path:
    """The user's, or small functions, on which a drill spends its time outside LLVM."""
    return rig.corpus or rig.write("small.c", small_functions(rig.size(100, 12)))


def random_steps(client: Client, rng: random.Random, steps: int, length: int) -> Iterator[StepResult]:
    """One episode of legal actions. It stays open if `steps` is less than `length`."""
    episode = client.reset(rng.getrandbits(63), length=length)
    mask = episode.functions[0].mask
    for _ in range(steps):
        result = client.step(episode.episode_id, int(rng.choice(np.flatnonzero(mask)[1:].tolist() or [1])))
        mask = result.functions[0].mask
        yield result
