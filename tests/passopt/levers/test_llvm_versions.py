"""Each LLVM has its own passes and spellings. passopt asks for them, and its plans open with any other."""

import itertools
from pathlib import Path

import pytest
from msgspec.structs import replace

from passopt import catalogue
from passopt.catalogue import PREPARE
from passopt.compiler.toolchain import taken_by
from passopt.engines.interface import Transform
from passopt.levers import codegen_options
from passopt.levers.branch_counts import KEEP_SELECTS
from passopt.levers.early_pipeline import EARLY_PIPELINES
from passopt.levers.late_pipeline import LATE_PIPELINES
from passopt.objectives.objective import objective_named
from passopt.plans import speed_pipelines
from passopt.plans.plan import ModuleStage, Plan

VERSIONS = ("oldest", "system", "newest")
LOGGER = Path(__file__).parents[3] / "examples/logger.c"
TEMPLATES = """
void put(int, const void *);
template <class T> struct Span {
    T *first; int count;
    T *begin() const { return first; }
    T *end() const { return first + count; }
};
template <class T, class F> static void each(Span<T> span, F visit) { for (T &item : span) visit(item); }
void report(Span<short[12]> rows) {
    each(rows, [](short *row) {
        for (int j = 0; j < 12; j++)
            if (row[j] == 12345) put(j, "found");
            else if (row[j] < 0) put(70000 + j, row);
    });
}
"""


@pytest.fixture(params=VERSIONS)
def version(request):
    return request.getfixturevalue(f"{request.param}_rig")


def test_every_stage_and_stock_list_runs(version):
    bitcode = version.unit(TEMPLATES, language="c++").bitcode
    functions = (f"function({','.join(passes)})" for passes in (catalogue.STOCK, speed_pipelines.STOCK))
    for pipeline in (
        *EARLY_PIPELINES.values(),
        *LATE_PIPELINES.values(),
        *speed_pipelines.EARLY_PIPELINES.values(),
        *functions,
    ):
        assert version.pool.transform(bitcode, Transform(pipeline=version.pool.spell(pipeline))) != bitcode


def test_a_search_gains_on_c_and_on_cxx_and_sets_options_of_the_code_generator(version):
    for unit, least in ((version.unit(LOGGER), 0.02), (version.unit(TEMPLATES, language="c++"), 0)):
        outcome = version.search(unit, budget=2)
        assert outcome.gain > least, outcome.fallback
        assert outcome.plan.stage.backend


def test_the_compiler_knows_every_option(version):
    options = (
        *codegen_options.options_for("EM_X86_64"),
        *itertools.chain(*codegen_options.speed_choices("EM_X86_64", False)),
    )
    options += (*sorted(codegen_options.BRANCHING.difference(options)), KEEP_SELECTS, *catalogue.PASS_OPTIONS)
    newer = {option for option in options if option.startswith(("-apply-ext-tsp-for-size", "-misched-prera"))}
    unknown = newer if version.compiler.major == 19 else set()
    assert set(options).difference(taken_by(version.compiler, options)) == unknown


@pytest.mark.parametrize(("maker", "reader"), list(itertools.permutations(VERSIONS, 2)))
def test_a_plan_spelt_by_one_llvm_builds_with_another(request, maker, reader):
    spell, rig = request.getfixturevalue(f"{maker}_rig").pool.spell, request.getfixturevalue(f"{reader}_rig")
    stage = ModuleStage(spell(PREPARE), {}, spell(EARLY_PIPELINES["medium"]))
    plan = Plan(stage=stage, default=spell(",".join(catalogue.FUNCTION_PASSES)))
    objective_named(plan.objective).check(plan)
    assert rig.build(rig.unit(TEMPLATES, language="c++"), plan).functions


def test_a_small_memcmp_is_expanded_as_the_compiler_expands_it(version):
    unit = version.unit("int equal(char *a, char *b) { return !__builtin_memcmp(a, b, 12); }", "-O2")
    assert not unit.baseline.undefined
    assert not version.build(unit, replace(version.plan(), ending="")).undefined


def test_functions_with_different_denormal_modes_have_different_settings(version):
    def settings(mode):
        unit = version.unit("float twice(float x) { return 2 * x; }", "-Xclang", f"-fdenormal-fp-math={mode}")
        return version.pool.survey(unit.bitcode)[0].settings

    assert len(set(map(settings, ("ieee", "preserve-sign", "positive-zero")))) == 3


def test_a_pass_with_an_unknown_parameter_gives_way_to_its_nearest_listed_setting():
    substitutes = catalogue.substitutes(lambda name: "pre" not in name)
    assert catalogue.substituted("gvn<no-pre>,sroa<preserve-cfg>,dse", substitutes) == "gvn,sroa<modify-cfg>,dse"


def test_an_unknown_pass_is_left_out_unless_a_correct_object_needs_it():
    substitutes = catalogue.substitutes(lambda name: name not in ("dse", "constmerge", "coro-split"))
    pipeline = "cgscc(function(dse),coro-split),constmerge,function(adce,dse)"
    assert catalogue.substituted(pipeline, substitutes) == "cgscc(coro-split),function(adce)"
