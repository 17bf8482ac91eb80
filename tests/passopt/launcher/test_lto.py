import pytest

LINK = ("clang-22", "-Oz", "-flto", "-fuse-ld=lld")


@pytest.fixture
def objects(project):
    project.write("early.c", 'int puts(const char *); __attribute__((constructor)) void early(void) { puts("early"); }')
    project.run("clang-22", "-Oz", "-flto", "-c", "mix.c", "main.c", "early.c")
    return project


def exported(project, name):
    return project.run("llvm-nm-22", "--extern-only", "--just-symbol-name", name).stdout


def test_the_image_is_smaller_and_the_same_program(objects):
    objects.run("llvm-ar-22", "rc", "libmix.a", "mix.o")
    inputs = ("main.o", "-L.", "-lmix", "-Wl,--whole-archive", "early.o", "-Wl,--no-whole-archive")
    words = (*LINK, *inputs, "-Wl,-Map=image.map,--dependency-file=image.d,-rpath,$ORIGIN", "-o", "image")
    objects.run(*words)
    dependencies, plain_map = objects.read("image.d"), objects.read("image.map")
    (objects / "image").rename(objects / "plain")
    before = {path.name for path in objects.folder.iterdir()}
    objects.cc(*words)
    assert objects.size("image") < objects.size("plain"), objects.stats()
    assert objects.run("./image").stdout == objects.run("./plain").stdout
    assert exported(objects, "image") == exported(objects, "plain")
    assert b"\0$ORIGIN\0" in objects.read("image")
    assert objects.read("image.d") == dependencies and objects.read("image.map") != plain_map
    assert {path.name for path in objects.folder.iterdir()} == before | {"image"}
    assert not list((objects / "../tmp").iterdir())
    cold = objects.read("image")
    objects.cc(*words)
    assert objects.read("image") == cold and objects.stats()["cache_hits"] == 1


def test_an_archive_member_that_only_dead_code_asked_for_still_runs(objects):
    objects.write("dead.c", "void early(void); void dead(void) { early(); }")
    objects.run("clang-22", "-Oz", "-flto", "-c", "dead.c")
    objects.run("clang-22", "-Oz", "-c", "early.c")
    objects.run("llvm-ar-22", "rc", "libearly.a", "early.o")
    objects.cc(*LINK, "main.o", "mix.o", "dead.o", "libearly.a")
    assert objects.run("./a.out").stdout.startswith("early\n")


def test_thin_inputs_other_linkers_and_exclusions_are_left_alone(objects):
    objects.run("clang-22", "-Oz", "-flto=thin", "-c", "early.c")
    before = {path.name for path in objects.folder.iterdir()}
    objects.cc(*LINK, "main.o", "mix.o", "early.o")
    assert {path.name for path in objects.folder.iterdir()} == before | {"a.out"}
    objects.cc(*LINK[:-1], "main.o", "mix.o", check=False)
    objects.write("passopt.toml", "exclude.functions = ['mix']")
    objects.cc(*LINK, "main.o", "mix.o")
    stats = objects.stats()
    assert list(stats["fallbacks"]) == ["some inputs of the link are ThinLTO"]
    assert set(stats["passed_through"]) == {
        "LTO with a linker other than lld",
        "LTO cannot honour the exclusions in passopt.toml",
    }


@pytest.mark.parametrize(
    ("compiling", "linking", "instruction"),
    [
        ("-mcmodel=large -fno-pic", "-no-pie -ffunction-sections", "movabs"),
        ("", "-Wl,--mllvm=-x86-speculative-load-hardening,-mllvm=-x86-slh-lfence", "lfence"),
    ],
)
def test_the_code_model_and_the_links_options_are_carried_over(project, compiling, linking, instruction):
    project.run("clang-22", "-Oz", "-flto", *compiling.split(), "-c", "mix.c", "main.c")
    project.cc(*LINK, "main.o", "mix.o", *linking.split())
    assert project.stats()["smaller"] == 1, project.stats()
    assert instruction in project.run("llvm-objdump-22", "-d", "a.out").stdout


def test_a_link_without_the_machine_outliner_gets_none(project):
    steps = "".join(
        f"void step{n}(void) {{ port = 1; port = 20; port = 300; port = 4; port = {n}; }}" for n in range(4)
    )
    project.write("steps.c", f"volatile int port; {steps}")
    target = ("--target=thumbv7em-none-eabi", "-nostdlib")
    project.run("clang-22", *target, "-Oz", "-flto", "-c", "mix.c", "steps.c")
    words = (*LINK, *target, "mix.o", "steps.o", "-Wl,-e,mix", *(f"-Wl,-u,step{n}" for n in range(4)))
    project.run(*words)
    assert b"OUTLINED" in project.read("a.out")
    project.cc(*words, "-mno-outline")
    assert project.stats()["smaller"] == 1 and b"OUTLINED" not in project.read("a.out")


def test_exclusions_beside_a_source_hold_for_a_link_in_another_folder(project):
    project.write("my library/mix.c", project.read("mix.c"))
    project.write("my library/passopt.toml", "exclude.functions = ['mix']")
    project.run("clang-22", "-Oz", "-flto", "-c", project / "my library/mix.c", "main.c")
    project.run("llvm-ar-22", "rc", "libmix.a", "mix.o")
    project.cc(*LINK, "main.o", "libmix.a")
    assert list(project.stats()["fallbacks"]) == ["LTO cannot honour the exclusions in passopt.toml"]
