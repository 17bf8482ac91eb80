import io
import sys

import pytest
from elftools.elf.elffile import ELFFile

from cli.drills.samples import MATRIX_PRODUCT
from passopt.objects.object_file import read_object

FEATURES = r"""
#include <coroutine>
#include <typeinfo>
extern "C" int printf(const char *, ...);
#include "mix.c"
struct Shape { virtual ~Shape() = default; };
struct Square : Shape {};
struct Task {
    struct promise_type {
        int value;
        Task get_return_object() { return {std::coroutine_handle<promise_type>::from_promise(*this)}; }
        std::suspend_never initial_suspend() { return {}; }
        std::suspend_always final_suspend() noexcept { return {}; }
        std::suspend_always yield_value(int v) { value = v; return {}; }
        void return_void() {}
        void unhandled_exception() {}
    };
    std::coroutine_handle<promise_type> handle;
};
static Task count(int n) { co_yield n; co_yield n * 2; }
// With clang 19 a file with a coroutine starts from the compiler's own passes. This gains even after those.
int partition(int *p, int pivot, int n) {
    int i = 0, j = n - 1;
    while (i <= j) {
        while (p[i] < pivot) i++;
        while (p[j] > pivot) j--;
        if (i <= j) { int kept = p[i]; p[i++] = p[j]; p[j--] = kept; }
    }
    return i;
}
thread_local int local = 5;
int constructed;
__attribute__((constructor)) static void construct() { constructed = printf("constructed\n"); }
__attribute__((weak)) int hook() { return 1; }
inline __attribute__((noinline)) int shared() { static int calls; return ++calls; }
__attribute__((noinline)) void fail(int n) { if (n) throw Square(); }
__attribute__((visibility("default"))) void report(int n) {
    Task task = count(n);
    task.handle.resume();
    try { fail(n); } catch (Shape &shape) { printf("%s %d\n", typeid(shape).name(), !!dynamic_cast<Square *>(&shape)); }
    asm("" : "+r"(n));
    shared();
    printf("%d %d %d %d %u %d\n", task.handle.promise().value, local += n, hook(), shared(), mix(n, n + 2), FORWARDED);
}
"""
CALLER = "void report(int); int hook() { return 42; } int main(int n, char **) { report(n); }"


def exported(project, name):
    symbols = read_object(project.read(name)).defined
    return {name: (s.binding, s.visibility) for name, s in symbols.items() if s.binding != "local"}


def sections(project, name):
    return {section.name for section in ELFFile(io.BytesIO(project.read(name))).iter_sections()}


def attributes(project, name):
    return ELFFile(io.BytesIO(project.read(name))).get_section_by_name(".ARM.attributes").data()


@pytest.mark.parametrize("version", [19, 22])
def test_flags_and_language_features_are_honoured(project, version):
    project.write("features.cpp", FEATURES)
    project.write("caller.cpp", CALLER)
    compiler = f"clang++-{version}"
    flags = ("-std=c++20", "-Oz", "-g", "-fPIC", "-ffunction-sections", "-fdata-sections", "-fvisibility=hidden")
    words = (compiler, *flags, "-Wp,-DFORWARDED=7", "-c", "features.cpp")
    project.run(*words, "-o", "plain.o")
    project.cc(*words, "-o", "small.o")
    assert project.size("small.o") < project.size("plain.o"), project.stats()
    assert exported(project, "small.o") == exported(project, "plain.o")
    expected = {".init_array", ".tdata.local", ".bss.constructed", ".text._Z6reporti", ".debug_info", ".llvm_addrsig"}
    assert expected <= sections(project, "plain.o") & sections(project, "small.o")
    project.run(compiler, "-c", "caller.cpp")
    for name in ("plain", "small"):
        project.run(compiler, f"{name}.o", "caller.o", "-Wl,--gc-sections", "-o", name)
    printed = project.run("./small").stdout
    assert printed == project.run("./plain").stdout
    assert printed.startswith("constructed\n6Square 1\n2 6 42 2 ")
    project.run(compiler, "-shared", "small.o", "-o", "small.so")
    project.run("llvm-dwarfdump-22", "--verify", "small.o")


def test_no_exceptions_and_no_rtti_leave_no_tables(project):
    project.write(
        "shape.cpp", '#include "mix.c"\nstruct S { virtual ~S(); virtual void f(); };\nvoid S::f() { S s; f(); }'
    )
    words = ("clang++-22", "-Os", "-fno-exceptions", "-fno-rtti", "-fno-asynchronous-unwind-tables", "-c", "shape.cpp")
    project.run(*words, "-o", "plain.o")
    project.cc(*words)
    assert project.size("shape.o") < project.size("plain.o")
    assert sections(project, "shape.o") == sections(project, "plain.o")
    assert exported(project, "shape.o") == exported(project, "plain.o")


def test_a_cortex_m_image_links_with_lld_and_is_smaller(project):
    project.write(
        "start.c",
        """unsigned mix(unsigned, unsigned);
        void _start(void) { register int r0 __asm__("r0") = mix(3, 5) % 100 + 1;
        __asm__ volatile("movs r7, #1; svc #0" : : "r"(r0)); }""",
    )
    flags = ("--target=thumbv7em-none-eabi", "-mcpu=cortex-m4", "-Oz", "-fno-unwind-tables")
    project.run("clang-22", *flags, "-c", "start.c")
    project.run("clang-22", *flags, "-c", "mix.c", "-o", "plain.o")
    project.cc("clang-22", *flags, "-c", "mix.c", "-o", "small.o")
    assert attributes(project, "small.o") == attributes(project, "plain.o")
    for name in ("plain", "small"):
        project.cc("clang-22", *flags, "-fuse-ld=lld", "-nostdlib", "start.o", f"{name}.o", "-o", name)
    assert project.size("small") < project.size("plain")
    statuses = [project.run("qemu-arm", name, check=False).returncode for name in ("plain", "small")]
    assert 0 < statuses[0] == statuses[1] <= 100


def test_zig_cc_is_its_own_baseline(project):
    project.write("mix.c", project.read("mix.c").decode() + MATRIX_PRODUCT)  # the embedded engine runs no module pass
    words = (sys.executable, "-m", "ziglang", "cc", "-Oz", "-c", "mix.c")
    project.run(*words, "-o", "plain.o")
    project.cc(*words)
    stats = project.stats()
    assert project.size("mix.o") < project.size("plain.o") == stats["baseline_bytes"], stats
    for name in ("plain", "mix"):
        project.run("clang-22", "main.c", f"{name}.o", "-o", name)
    assert project.run("./mix").stdout == project.run("./plain").stdout


def test_errors_are_the_compilers_own_and_other_sources_still_build(project):
    project.write("bad.c", "int f(void) { return missing; }")
    words = ("clang-22", "-Oz", "-c", "bad.c", "mix.c")
    plain, size = project.run(*words, check=False), project.size("mix.o")
    launched = project.cc(*words, check=False)
    assert (launched.returncode, launched.stderr) == (plain.returncode, plain.stderr)
    assert project.size("mix.o") < size
    assert not (project / "bad.o").exists()
    assert not list((project / "../tmp").iterdir())
