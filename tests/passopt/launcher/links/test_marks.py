import json

import pytest

# `pause` is gone before the link: clang inlines it into `blink`.
LED = """
volatile int port;
void tick(void);
static void pause(int n) { while (n--) tick(); }
__attribute__((noinline)) void blink(int n) { port = 1; pause(n); port = 0; }
"""
TICK = "extern volatile int port; __attribute__((noinline)) void tick(void) { port ^= 2; }"
MAIN = "unsigned mix(unsigned, unsigned); void blink(int); int main(int n) { blink(n); return mix(n, n + 4) & 1; }"
OBJECTS = ("main.o", "mix.o", "led.o", "tick.o")


@pytest.fixture
def sources(project):
    for name, text in (("my lib/led.c", LED), ("tick.c", TICK), ("main.c", MAIN)):
        project.write(name, text)
    return project


def frozen_by(project, kind="-flto"):
    """Link, and return the functions that the search left alone, and what passopt said."""
    done = project.cc("clang-22", "-Oz", kind, "-fuse-ld=lld", *OBJECTS, PASSOPT_PLANS="record")
    assert project.stats()["smaller"] == 1, project.stats()
    (plan,) = project.folder.glob("passopt-plans/a.out.link.*.json")
    return set(json.loads(plan.read_text())["frozen"]), done.stderr


def compiling(kind="-flto"):
    return ("clang-22", "-Oz", kind, "-w", "-c", "main.c", "mix.c", "my lib/led.c", "tick.c")


@pytest.mark.parametrize("kind", ["-flto", "-flto=thin"])
def test_an_excluded_function_holds_after_inlining_and_the_baseline_is_unchanged(sources, kind):
    sources.write("passopt.toml", "exclude.functions = ['pause']")
    images = []
    for run in (sources.run, sources.cc):
        run(*compiling(kind))
        sources.run("clang-22", "-Oz", kind, "-fuse-ld=lld", *OBJECTS)
        images.append(sources.read("a.out"))
    assert images[0] == images[1]
    sources.run("llvm-bcanalyzer-22", "--dump", "led.o")
    assert frozen_by(sources, kind) == ({"blink", "tick"}, "")


def test_an_excluded_file_costs_only_its_own_functions(sources):
    sources.write("my lib/passopt.toml", "exclude.files = ['led.c']")
    sources.cc(*compiling())
    assert frozen_by(sources) == ({"blink"}, "")


def test_an_object_from_before_an_exclusion_is_excluded_whole(sources):
    sources.write("my lib/passopt.toml", "exclude.functions = ['other']")
    sources.cc(*compiling())
    sources.write("my lib/passopt.toml", "exclude.functions = ['other', 'pause']")
    frozen, said = frozen_by(sources)
    assert frozen == {"blink", "tick"} and "excluding all of led.o," in said


def test_a_link_of_objects_that_passopt_never_saw_is_left_alone_under_exclusions(sources):
    sources.write("passopt.toml", "exclude.functions = ['pause']")
    sources.run(*compiling())
    sources.cc("clang-22", "-Oz", "-flto", "-fuse-ld=lld", *OBJECTS)
    assert [reason[:38] for reason in sources.stats()["fallbacks"]] == ["no object was compiled through passopt"]


def test_an_exclusion_holds_where_devirtualisation_splits_the_module(sources):
    classes = """
        extern "C" void tick(void); struct Pin { virtual void pause(int) = 0; };
        namespace { struct Led : Pin { void pause(int n) { while (n--) tick(); } } led; }
        Pin *volatile pin = &led; extern "C" { volatile int port; void blink(int n) { pin->pause(n); } }"""
    sources.write("led.cpp", classes)
    sources.write("passopt.toml", "exclude.functions = ['Led::pause']")
    flags = ("-flto=thin", "-fwhole-program-vtables", "-fvisibility=hidden", "-fno-rtti")
    sources.cc("clang-22", "-Oz", *flags, "-w", "-c", "main.c", "mix.c", "led.cpp", "tick.c")
    frozen, said = frozen_by(sources, "-flto=thin")
    assert not said and "tick" in frozen and any("Led5pause" in name for name in frozen)
