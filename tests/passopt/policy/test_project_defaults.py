import json
from dataclasses import replace

import pytest

from passopt.compiler.unit import load_unit
from passopt.errors import InputError
from passopt.levers.early_pipeline import EARLY_PIPELINES
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.objectives.size import SizeObjective
from passopt.policy.defaults import ProjectDefaults
from passopt.policy.network import SHIPPED_POLICY, load_policy
from passopt.search.size_search import starting_plan

DEFAULTS = ProjectDefaults(
    stage="light", outlining=True, ending="propagate", backend={"EM_X86_64": ("-disable-machine-cse",)}
)
TWINS = """
void put(int);
#define BODY { for (int i = 0; i < n; i++) { put(i * 3); put(i ^ n); put(n - i); } }
static void __attribute__((noinline)) left(int n) BODY
static void __attribute__((noinline)) right(int n) BODY
void both(int n) { left(n); right(n + 1); }
"""


@pytest.fixture
def fast_plan(toolchain, pool):
    """The plan that a search starts from."""

    def plan(source, target="x86_64-linux-gnu"):
        objective = SizeObjective(
            load_unit(source.encode(), [f"--target={target}"], toolchain.compiler, pool, "c"), pool
        )
        return starting_plan(objective, objective.first_plan(), replace(load_policy(), defaults=DEFAULTS).actions)

    return plan


def test_a_fast_search_starts_from_the_policys_defaults(fast_plan, pool):
    plan = fast_plan(TWINS)
    assert plan.stage.pipeline.startswith(pool.spell(EARLY_PIPELINES["light"]))
    assert (plan.stage.backend, plan.ending) == (("-disable-machine-cse",), LATE_PIPELINES["propagate"])


def test_the_back_end_options_of_one_architecture_are_not_used_on_another(fast_plan):
    assert "-disable-machine-cse" not in fast_plan(TWINS, "thumbv7em-none-eabi").stage.backend


def test_a_placed_function_gets_the_compilers_own_passes_whatever_the_defaults(fast_plan):
    plan = fast_plan(TWINS + '__attribute__((section(".ramfunc"))) void flash(int n) { put(n); }')
    assert (plan.frozen, list(plan.stage.stock), plan.passes_of("flash")) == (("flash",), ["flash"], "")


@pytest.mark.parametrize(
    ("defaults", "named"),
    [
        ({"stage": "internalize"}, "internalize"),
        ({"ending": "lower-atomic"}, "lower-atomic"),
        ({"backend": {"EM_ARM": ["-load=evil.so"]}}, "evil.so"),
        ({"pipeline": "newgvn"}, "pipeline"),
    ],
)
def test_a_default_from_outside_the_catalogue_is_refused(tmp_path, defaults, named):
    replace(load_policy(), defaults=DEFAULTS, advisors={}).save(tmp_path)
    assert load_policy(tmp_path).defaults == DEFAULTS
    spec = json.loads((tmp_path / "policy.json").read_text())
    assert spec["version"] == 2
    (tmp_path / "policy.json").write_text(json.dumps(spec | {"habits": defaults}))
    with pytest.raises(InputError, match=named):
        load_policy(tmp_path)


def test_no_adapted_policy_ships():
    for spec in SHIPPED_POLICY.parent.rglob("policy.json"):
        assert load_policy(spec.parent).defaults is None and '"adapted"' not in spec.read_text()
