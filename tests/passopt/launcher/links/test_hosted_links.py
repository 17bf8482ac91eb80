import os
import pty
import subprocess

import pytest

CLANG = ("clang-22", "-Oz")
LINK = (*CLANG, "-flto", "-fuse-ld=lld")
EARLY = 'int puts(const char *); __attribute__((constructor)) void early(void) { puts("early"); }'
# It is smaller if its constants stay in the loop, since it then has fewer registers to save.
HOISTING = "void mix(volatile int *p, int more(void)) { do { *p = 1111; *p = 1222; *p = 1333; } while (more()); }"


@pytest.fixture
def objects(project):
    project.write("early.c", EARLY)
    project.run(*CLANG, "-flto", "-c", "mix.c", "main.c", "early.c")
    return project


def files_of(project):
    return {path for path in project.folder.rglob("*")}


def linked_both_ways(project, *words, output="image"):
    """Link with the compiler to `plain`, and with passopt to `output`. Return what passopt printed."""
    project.run(*words, "-o", output)
    (project / output).rename(project / "plain")
    done = project.cc(*words, "-o", output)
    assert project.size(output) < project.size("plain"), project.stats()
    return done


def test_the_image_is_smaller_and_the_same_program(objects):
    objects.run("llvm-ar-22", "rc", "libmix.a", "mix.o")
    inputs = ("main.o", "-L.", "-lmix", "-Wl,--whole-archive", "early.o", "-Wl,--no-whole-archive")
    words = (*LINK, *inputs, "-Wl,-Map=image.map,--dependency-file=image.d,-rpath,$ORIGIN", "-o", "image")
    objects.run(*words)
    dependencies, plain_map = objects.read("image.d"), objects.read("image.map")
    (objects / "image").rename(objects / "plain")
    before = files_of(objects)
    assert objects.cc(*words).stderr == ""
    stats = objects.stats()
    assert (stats["baseline_bytes"], stats["bytes"]) == (objects.size("plain"), objects.size("image"))
    assert objects.size("image") < objects.size("plain")
    assert objects.run("./image").stdout == objects.run("./plain").stdout
    assert b"\0$ORIGIN\0" in objects.read("image")
    assert objects.read("image.d") == dependencies and objects.read("image.map") != plain_map
    assert files_of(objects) == before | {objects / "image"}
    assert not list((objects / "../tmp").iterdir())
    cold = objects.read("image")
    objects.cc(*words)
    assert objects.read("image") == cold and objects.stats()["cache_hits"] == 1


def test_symbols_resolve_as_they_do_with_the_bitcode_in_the_link(objects):
    objects.write("dead.c", "void early(void); void dead(void) { early(); }")
    for name in ("first", "second"):  # of two weak definitions the first counts, though it is bitcode
        objects.write(f"{name}.c", f'__attribute__((weak)) const char *who(void) {{ return "{name}"; }}')
    objects.write("ask.c", EARLY.replace("early(void)", "ask(void)").replace('"early"', "who()"))
    objects.run(*CLANG, "-flto", "-c", "dead.c", "first.c")
    objects.run(*CLANG, "-c", "-include", "second.c", "ask.c")
    objects.run(*CLANG, "-c", "early.c")
    objects.run("llvm-ar-22", "rc", "libearly.a", "early.o")
    linked_both_ways(objects, *LINK, "main.o", "mix.o", "dead.o", "first.o", "libearly.a", "ask.o")
    assert objects.run("./image").stdout.startswith("early\nfirst\n")


def test_thin_and_full_inputs_are_merged_with_their_statics_kept_apart(objects):
    counter = "static volatile int n = {0}; static __attribute__((noinline)) int next(void) {{ return n += {0}; }}"
    idle = 'static volatile int nop; int common; void idle(void) { __asm__("nop"); nop += common++; }'
    objects.write("idle.c", idle)
    for name, step in (("a", 1), ("b", 10)):
        objects.write(f"lib/{name}.c", f"{counter.format(step)} int {name}(void) {{ return next(); }}")
    printing = 'int printf(const char *, ...), a(void), b(void); void c(void) { printf("%d ", a() + a() * b()); }'
    printing += '__asm__("nop"); int common; __attribute__((destructor)) void d(void) { printf("%d", common); }'
    objects.write("c.c", printing.replace("void c", "__attribute__((constructor)) void c"))
    objects.run(*CLANG, "-flto=thin", "-fcommon", "-c", "lib/a.c", "lib/b.c", "c.c", "mix.c", "idle.c")
    objects.run("llvm-ar-22", "rcT", "lib/thin.a", "a.o", "b.o")
    before = files_of(objects)
    inputs = ("early.o", "c.o", "main.o", "mix.o", "lib/thin.a", "idle.o", "-Wl,-u,idle")
    linked_both_ways(objects, "clang-22", "-fuse-ld=lld", *inputs)
    assert objects.run("./image").stdout == objects.run("./plain").stdout
    assert {"n.1000", "n.1001"} <= set(objects.run("llvm-nm-22", "-j", "image").stdout.split())
    assert files_of(objects) == before | {objects / "image", objects / "plain"}


@pytest.mark.parametrize("kind", ["-flto", "-flto=thin"])
def test_a_cxx_library_keeps_its_versions_constructors_and_exceptions(project, kind):
    thrower = """
        extern "C" { unsigned mix(unsigned, unsigned); int puts(const char *); }
        struct Note { Note(const char *text) { puts(text); } ~Note() { puts("gone"); } } first("first");
        extern "C" void risky(unsigned x) { Note inner("inner"); throw mix(x, x + 4); }"""
    project.write("risky.cpp", thrower)
    older = 'extern "C" void older() {} __asm__(".symver older, risky@V0");'
    project.write("later.cpp", f'extern "C" int puts(const char *); int later = puts("later"); {older}')
    caller = 'extern "C" void risky(unsigned); int main(int n, char **) { try { risky(n); } catch (unsigned x) { %s } }'
    project.write("user.cpp", caller % '__builtin_printf("%u", x);')
    project.write("exports.map", "V0 {}; V1 { global: risky; local: *; } V0;")
    project.run(*CLANG, kind, "-fPIC", "-fcf-protection", "-c", "risky.cpp", "later.cpp", "mix.c")
    words = ("clang++-22", "-Oz", kind, "-fuse-ld=lld", "-shared", "-Wl,--version-script=exports.map,-soname=lib.so")
    linked_both_ways(project, *words, "risky.o", "later.o", "mix.o", output="lib.so")
    project.run("clang++-22", "user.cpp", "lib.so", "-o", "user")
    printed = project.run("./user", LD_LIBRARY_PATH=".").stdout
    assert set(project.run("llvm-nm-22", "-DUj", "lib.so").stdout.split()) == {"risky@@V1", "risky@V0"}
    (project / "plain").rename(project / "lib.so")
    assert printed.startswith("first\nlater\ninner\ngone\n")
    assert printed == project.run("./user", LD_LIBRARY_PATH=".").stdout


@pytest.mark.parametrize(
    ("compiling", "linking", "instruction"),
    [
        ("-mcmodel=large -fno-pic", "-no-pie -ffunction-sections", "movabs"),
        ("", "-Wl,--mllvm=-x86-speculative-load-hardening,-mllvm=-x86-slh-lfence", "lfence"),
    ],
)
def test_the_code_model_and_the_links_options_are_carried_over(project, compiling, linking, instruction):
    project.run(*CLANG, "-flto", *compiling.split(), "-c", "mix.c", "main.c")
    project.cc(*LINK, "main.o", "mix.o", *linking.split())
    assert project.stats()["smaller"] == 1, project.stats()
    assert instruction in project.run("llvm-objdump-22", "-d", "a.out").stdout


@pytest.mark.parametrize("lto", [("-flto", "-fuse-ld=lld"), ()])
def test_a_call_that_compiles_and_links_gains_and_keeps_its_dependency_file(new_project, project, lto):
    project = project if lto else new_project()
    words = (*CLANG, *lto, "-MD", "main.c", "mix.c", "-lm")
    project.run(*words, "-o", "image")
    dependencies = project.read("image.d")
    linked_both_ways(project, *words)
    assert project.run("./image").stdout == project.run("./plain").stdout
    assert project.read("image.d") == dependencies and not list(project.folder.glob("*.o"))


def test_a_source_with_an_error_fails_the_call_as_it_does_the_compiler(project):
    project.write("bad.c", "int x = ;")
    words = (*LINK, "bad.c", "main.c", "mix.c")
    ours, theirs = project.cc(*words, check=False), project.run(*words, check=False)
    assert (ours.returncode, ours.stderr) == (theirs.returncode, theirs.stderr) and not (project / "a.out").exists()


def test_what_lto_warns_of_is_still_said_and_can_still_be_fatal(objects):
    objects.write(
        "old.c", '__attribute__((warning("too old"))) int getpid(void); int old(void) { return getpid() + 1; }'
    )
    objects.run(*CLANG, "-flto", "-c", "old.c")
    words = (*LINK, "main.o", "mix.o", "old.o", "-Wl,-u,old")
    assert linked_both_ways(objects, *words).stderr.count("too old") == 1
    assert objects.cc(*words, "-Wl,--fatal-warnings", check=False).returncode == 1


def test_one_input_at_os_makes_the_link_keep_its_speed(project):
    project.write("hoisting.c", HOISTING)
    project.write("other.c", "int other(int a) { return a + 1; }")
    target = ("--target=riscv32-unknown-elf", "-march=rv32imac")
    project.run(*CLANG, *target, "-flto", "-c", "other.c")
    project.run(*CLANG, *target, "-flto", "-c", "hoisting.c", "-Os")
    link = (*LINK, *target, "-nostdlib", "-Wl,--entry=mix,--undefined=other", "other.o", "hoisting.o")
    project.cc(*link, "-o", "kept")
    project.cc(*link, "-o", "smallest", PASSOPT_KEEP_SPEED="0")
    assert project.size("smallest") < project.size("kept")


def test_a_cold_function_at_o2_does_not_make_a_link_at_oz_keep_its_speed(project):
    project.write("hoisting.c", HOISTING)
    project.write("other.c", "__attribute__((cold)) int other(int a) { return a + 1; }")
    target = ("--target=riscv32-unknown-elf", "-march=rv32imac")
    project.run(*CLANG, *target, "-flto", "-c", "other.c", "-O2")
    project.run(*CLANG, *target, "-flto", "-c", "hoisting.c")
    link = (*LINK, *target, "-nostdlib", "-Wl,--entry=mix,--undefined=other", "other.o", "hoisting.o")
    project.cc(*link, "-o", "usual")
    project.cc(*link, "-o", "kept", PASSOPT_KEEP_SPEED="1")
    assert project.size("usual") < project.size("kept")


def test_a_link_that_passopt_cannot_work_on_ends_as_the_compilers_does(objects):
    objects.run("clang-22", "-O1", "-flto", "-c", "main.c", "-o", "fast_main.o")
    objects.run("clang-22", "-O1", "-flto", "-c", "mix.c", "-o", "fast_mix.o")
    for inputs in (["main.o"], ["fast_main.o", "fast_mix.o"], ["main.o", "mix.o", "-Wl,--lto-partitions=2"]):
        theirs = objects.run(*LINK, *inputs, "-o", "plain", check=False)
        ours = objects.cc(*LINK, *inputs, check=False)
        why = "passopt: warning: a.out is left as it is: LTO with the linker option --lto-partitions\n"
        said = why if inputs[2:] else theirs.stderr.replace("plain", "a.out")
        assert (ours.returncode, ours.stderr) == (theirs.returncode, said)
        assert not (objects / "a.out").exists() if ours.returncode else objects.read("a.out") == objects.read("plain")
    objects.cc(*LINK[:-1], "main.o", "mix.o", check=False)
    stats = objects.stats()
    assert list(stats["fallbacks"]) == ["no input of the link was compiled with -Os or -Oz"]
    assert set(stats["passed_through"]) == {
        "the link fails: undefined symbol: mix",
        "LTO with the linker option --lto-partitions",
        "LTO with a linker other than lld",
    }


def test_a_terminal_shows_progress_and_more_workers_give_the_same_bytes(objects):
    images = []
    for jobs in (1, 3):
        objects.write("passopt.toml", f"jobs = {jobs}\ncache.megabytes = 0")
        terminal, theirs = pty.openpty()
        command = [objects.passopt, "cc", *LINK, "main.o", "mix.o"]
        done = subprocess.run(
            command, cwd=objects.folder, env=objects.environment, stdout=subprocess.PIPE, stderr=theirs
        )
        os.close(theirs)
        assert b"passopt: a.out" in os.read(terminal, 4096) and (done.returncode, done.stdout) == (0, b"")
        os.close(terminal)
        images.append(objects.read("a.out"))
    assert images[0] == images[1] and objects.stats()["smaller"] == 2


def test_a_variable_that_another_modules_assembly_writes_is_not_taken_for_a_constant(objects):
    objects.write("flag.c", "int flag = 1; __attribute__((noinline)) void reset(void) { flag = 1; }")
    setter = """
        extern int flag; int printf(const char *, ...); void reset(void);
        __attribute__((constructor)) void set(void) {
            reset(); __asm__ volatile("movl $7, flag(%%rip)" ::: "memory"); printf("%d ", flag); }"""
    objects.write("set.c", setter)
    objects.run(*CLANG, "-flto=thin", "-c", "flag.c", "set.c")
    linked_both_ways(objects, *LINK, "main.o", "mix.o", "flag.o", "set.o")
    assert objects.run("./image").stdout.startswith("7 ")


def test_the_linkers_own_output_option_names_the_image_and_its_map_may_be_printed(objects):
    objects.write("a.out", "another program")
    words = (*LINK, "main.o", "mix.o", "-Wl,-o,image,-M")
    done = objects.cc(*words)
    assert "image.lto.o:(.text.main)" in done.stdout and not done.stderr
    assert objects.stats()["baseline_bytes"] > objects.stats()["bytes"] == objects.size("image")
    for more, plans in ((), "replay"), (("-Wl,--lto-partitions=2",), "off"):
        assert objects.cc(*words, *more, check=False, PASSOPT_STRICT="1", PASSOPT_PLANS=plans).returncode == 1
        assert objects.read("a.out") == b"another program" and not (objects / "image").exists()


def test_bisect_names_no_exclusion_for_a_decision_about_a_whole_link(objects):
    objects.run(*LINK, "main.o", "mix.o", "-o", "plain")
    build = f"passopt cc {' '.join(LINK)} main.o mix.o"
    said = objects.run(objects.passopt, "bisect", "--build", build, "--test", "cmp a.out plain").stdout
    assert "a.out" in said and "PASSOPT_DISABLE=1" in said and "[exclude]" not in said
