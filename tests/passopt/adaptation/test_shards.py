import pytest

from passopt.adaptation.splits import ProjectFile, deal
from passopt.compiler.unit import load_unit

C = """
void put(int);
static int twice(int x) { return 2 * x; }
static __attribute__((noinline)) int helper(int x) { put(x); return x + 7; }
int caller(int x) { return helper(twice(x)) + helper(x + 3); }
int other(int) __attribute__((alias("caller")));
static int in_table(int x) { return twice(x) ^ 5; }
int (*const table[])(int) = {in_table, caller};
int jumps(int i) { static void *to[] = {&&a, &&b}; goto *to[i]; a: put(1); b: put(2); return other(i); }
"""
CXX = """
void risky(int);
struct Box { int value; Box(int); virtual ~Box(); };
Box::Box(int x) : value(x) { risky(x); }
Box::~Box() { value = 0; }
template <class T> __attribute__((noinline)) T thrice(T x) { risky(x); return 3 * x; }
int guarded(int x) { try { Box box(x); return thrice(x); } catch (int caught) { return caught; } }
"""


@pytest.fixture
def project_file(toolchain, pool):
    def compiled(source, *flags, language="c"):
        return ProjectFile.of(load_unit(source.encode(), flags, toolchain.compiler, pool, language), pool)

    return compiled


@pytest.mark.parametrize(("source", "language", "flags"), [(C, "c", ["-g"]), (CXX, "c++", ["-fPIC"])], ids=["c", "c++"])
def test_a_shard_has_its_own_functions_and_no_others(project_file, source, language, flags):
    file = project_file(source, *flags, language=language)
    assert len(file.digests) >= 4
    for name in file.digests:
        assert set(file.shard({name}).baseline.functions) == {name}


def test_a_shard_with_every_function_compiles_to_the_size_of_its_file(project_file):
    file = project_file(C)
    assert file.shard(file.digests.keys()).baseline.size == file.unit.baseline.size


def test_functions_with_one_body_are_on_one_split_and_none_is_on_two(project_file):
    template = "int {name}{n}(int *p) {{ return p[{n}] * {n} + p[0]; }}\n"
    files = [project_file("".join(template.format(name=name, n=n) for n in range(3, 23))) for name in ("a", "b")]
    deals = [deal(files, (0.7, 0.3), 1e9, seed) for seed in range(3)]
    for (training_a, training_b), (held_a, held_b) in deals:
        assert {name[1:] for name in held_a} == {name[1:] for name in held_b}
        assert training_a | held_a == files[0].digests.keys() and not training_b & held_b
        assert 5 <= len(held_a) <= 7
    assert deals[0] != deals[1]


def test_a_project_past_the_limit_is_sampled_and_every_split_still_gets_a_function(project_file):
    splits = deal([project_file(C)], (0.5, 0.2, 0.3), most_bytes=1, seed=0)
    assert [len(names) for (names,) in splits] == [1, 1, 1]
