import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import passopt
from passopt.catalogue import STOCK
from passopt.driver.result import summarise_passes
from passopt.objects.demangle import demangle
from passopt.policy.actions import default_actions
from passopt.policy.episode import observation_names

IR = """
define i32 @sum(ptr %p, i32 %n, i32 %k) minsize optsize nounwind {
entry:
  br label %test
test:
  %i = phi i32 [0, %entry], [%next, %body]
  %sum = phi i32 [0, %entry], [%more, %body]
  %again = icmp ult i32 %i, %n
  br i1 %again, label %body, label %done
body:
  %index = zext i32 %i to i64
  %at = getelementptr inbounds i32, ptr %p, i64 %index
  %item = load i32, ptr %at
  %scale = add i32 %k, 3
  %scaled = mul i32 %item, %scale
  %more = add i32 %sum, %scaled
  %next = add i32 %i, 1
  br label %test
done:
  ret i32 %sum
}
"""
FAST = passopt.Options(effort="fast", jobs=1)
ACTIONS = default_actions()


def with_agent(score_actions):
    return replace(FAST, budget=8, policy=SimpleNamespace(score_actions=score_actions))


def test_importing_the_package_imports_nothing_else():
    script = "import sys; before = set(sys.modules); import passopt; assert set(sys.modules) - before == {'passopt'}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_text_a_file_and_a_replayed_plan_give_one_object(tmp_path):
    (tmp_path / "a.ll").write_text(IR)
    result = passopt.optimise_module(IR, options=FAST)
    replayed = passopt.optimise_file(str(tmp_path / "a.ll"), plan=result.plan)
    assert result.bytes < result.baseline_bytes
    assert (replayed.object_code, replayed.tries) == (result.object_code, 0)
    assert [path.name for path in tmp_path.iterdir()] == ["a.ll"]


def test_an_agent_chooses_the_tries_and_is_asked_again_after_it_has_learnt():
    scores, shapes = np.zeros(len(ACTIONS)), set()
    options = with_agent(lambda observation: shapes.add(observation.shape) or scores)
    results = []
    for kind in ("drop:", "start:"):
        scores[:] = [name.startswith(kind) for name in ACTIONS.names]
        results.append(passopt.optimise_module(IR, options=options))
    assert shapes == {(len(observation_names(ACTIONS)),)}
    assert results[0].plan != results[1].plan


def test_bitcode_is_taken_as_bytes(system_rig):
    result = passopt.optimise_module(system_rig.unit("int f(int x) { return x; }").bitcode, options=FAST)
    assert [function.name for function in result.functions] == ["f"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: passopt.optimise_module("define"), "not valid IR"),
        (lambda: passopt.optimise_module(7), "not IR text"),
        (lambda: passopt.optimise_module(IR, "-g -Os"), "list of words"),
        (lambda: passopt.optimise_module(IR, plan="plan.json"), "not valid JSON"),
        (lambda: passopt.optimise_module(IR, plan='{"version": 1, "objective": "speed"}'), "not for size"),
        (lambda: passopt.optimise_file("absent.c"), "cannot read"),
        (lambda: passopt.Options(policy=print), "needs the method score_actions"),
        (lambda: passopt.optimise_module(IR, options=with_agent(lambda _: 3)), r"their shape is \(\)"),
        (lambda: passopt.optimise_module(IR, options=with_agent(lambda _: [np.nan] * len(ACTIONS))), "NaN"),
        (lambda: passopt.Options(effort="hard"), "unknown effort"),
        (lambda: passopt.Options(budget=1.5), "whole number"),
        (lambda: passopt.Options(exclude="isr_*"), "list of patterns"),
    ],
)
def test_misuse_raises_the_one_public_error(call, cause):
    with pytest.raises(passopt.PassoptError, match=cause):
        call()


@pytest.mark.parametrize(
    ("symbol", "name"),
    [("_ZN2ns1fEi", "ns::f(int)"), ("_RNvCs1_5crate3run", "crate::run"), ("i", "i"), ("_Zxx", "_Zxx"), ("é", "é")],
)
def test_only_mangled_names_are_demangled(symbol, name):
    assert demangle(symbol) == name


@pytest.mark.parametrize(
    ("passes", "after_stock", "summary"),
    [
        (STOCK, False, "stock"),
        (STOCK[::-1], False, "stock, reordered"),
        ([*(name for name in STOCK if name != "gvn"), "sink", "sink"], False, "stock -gvn +sink*2"),
        (["loop-mssa(licm<allowspeculation>)", "gvn<no-pre;no-load-pre>"], False, "licm, gvn"),
        (["gvn", "sink", "dse"] * 2, False, "gvn, sink, dse, gvn and 2 more"),
        ([], False, "the early pipeline alone"),
        (["sink"], True, "stock, then sink"),
    ],
)
def test_passes_are_summarised_in_a_few_words(passes, after_stock, summary):
    assert summarise_passes(",".join(passes), after_stock) == summary
