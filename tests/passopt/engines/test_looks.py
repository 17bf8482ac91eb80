"""What an engine tells without compiling: a list's IR, and what LLVM's inliner knows of each call site."""

import pytest

from passopt.engines.interface import SITE_FEATURE_NAMES, Look, Transform
from passopt.engines.pool import EnginePool
from passopt.objectives.size import SizeObjective

CASES = "".join(f"case {n}: put({n * n}, x); put(x, {n}); break;" for n in range(6))
CALLS = f"""void put(int, int);
    void choose(int x) {{ switch (x) {{ {CASES} }} }}
    void constant(void) {{ choose(2); }}
    void variable(int x) {{ choose(x); choose(x + 1); }}"""


def features_by_caller(sites):
    assert {site.callee for site in sites} == {"choose"}
    return {site.caller: dict(zip(SITE_FEATURE_NAMES, site.features, strict=True)) for site in sites}


def prepared(rig):
    return SizeObjective(rig.unit(CALLS, "--target=x86_64-linux-gnu"), rig.pool).prepared().bitcode


def test_a_look_shows_the_ir_that_a_try_compiles_and_known_ir_is_not_sent_again(rig):
    objective = SizeObjective(rig.unit(CALLS), rig.pool)
    (task,) = objective.tasks(objective.first_plan(), ["choose"])
    look, tried = rig.pool.look(task.slice, ["lower-switch"]), rig.pool.attempt(task.slice, ["lower-switch"])
    assert (look.digest, look.features) == (tried.digest, tried.features)
    assert rig.pool.look(task.slice, ["lower-switch"], [look.digest]) == Look(look.digest)
    assert rig.pool.look(task.slice, [], [look.digest]).features == task.slice.features != look.features


@pytest.mark.parametrize("version", ["oldest", "system", "newest"])
def test_each_call_site_gets_its_own_features_from_the_inliner(request, version):
    rig = request.getfixturevalue(f"{version}_rig")
    found = features_by_caller(rig.pool.call_sites(prepared(rig)))
    assert {name: each["constant_args"] for name, each in found.items()} == {"constant": 1, "variable": 0}
    assert found["constant"]["dead_blocks"] > found["variable"]["dead_blocks"] == 0


def test_what_the_inliner_says_does_not_depend_on_the_workers_back_end_options(system_rig):
    bitcode = prepared(system_rig)
    with EnginePool(system_rig.pool.library, jobs=1) as pool:
        first = features_by_caller(pool.call_sites(bitcode))
        pool.transform(bitcode, Transform(backend=("-min-jump-table-entries=8",)))
        assert first["variable"]["jump_table_penalty"] > 0
        assert features_by_caller(pool.call_sites(bitcode)) == first


def test_llvmlite_knows_no_call_site(embedded_rig):
    assert embedded_rig.pool.call_sites(embedded_rig.unit(CALLS).bitcode) == []
