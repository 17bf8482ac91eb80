"""Searches of WebAssembly objects, on each engine."""

import re
from pathlib import Path

import pytest

from passopt.checks.machine.code import Code

WASM = "--target=wasm32-wasip1"
LOGGER = Path(__file__).parents[3] / "examples/logger.c"
COPIES = """struct point { double x, y, z; };
void swap(struct point *a, struct point *b, struct point *c) { *c = *a; *a = *b; *b = *c; }"""
DEVICE = """struct port { volatile int words[6]; };
static void clear(struct port *p) { p->words[0] = 0; p->words[1] = 0; p->words[2] = 0; p->words[3] = 0; }
int reset(struct port *p) { p->words[5]; p->words[5]; clear(p); clear(p); return p->words[4]; }"""


def test_an_object_shrinks_and_keeps_its_imports_exports_and_features(rig):
    outcome = rig.search(rig.unit(LOGGER, WASM, "-nostdlibinc"), budget=2)
    assert outcome.result.size < outcome.baseline.size
    assert {"the features", "the exported symbol logger_receive"} <= outcome.baseline.contents.interface.keys()
    assert outcome.result.contents.interface == outcome.baseline.contents.interface


@pytest.mark.parametrize(
    ("flags", "callees"), [((), {"memory.copy"}), (("-mcpu=mvp",), set()), (("-Os",), set())], ids=["Oz", "mvp", "Os"]
)
def test_a_copy_becomes_one_instruction_unless_that_needs_a_new_feature_or_speed_counts(system_rig, flags, callees):
    outcome = system_rig.search(system_rig.unit(COPIES, WASM, *flags), budget=2)
    assert Code(outcome.result).function("swap").callees == callees


def test_volatile_accesses_are_neither_dropped_nor_joined(system_rig):
    outcome = system_rig.search(system_rig.unit(DEVICE + COPIES, WASM), budget=8)
    ours, theirs = (
        [
            (each.name, each.immediates)
            for each in built.contents.instructions(built.defined["reset"].section)
            if re.search("load|store|memory", each.name)
        ]
        for built in (outcome.result, outcome.baseline)
    )
    assert not outcome.fallback and ours == theirs and len(ours) >= 3


@pytest.mark.parametrize(
    ("flags", "cause"), [((WASM, "-fwasm-exceptions"), "-wasm-enable-eh"), (("--target=wasm64",), "wasm32")]
)
def test_what_the_checks_cannot_read_keeps_the_compilers_object(system_rig, flags, cause):
    outcome = system_rig.search(system_rig.unit(COPIES, *flags, language="c++"), budget=2)
    assert cause in outcome.fallback and outcome.result is outcome.baseline
