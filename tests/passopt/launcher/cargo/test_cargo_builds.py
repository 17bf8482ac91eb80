"""`passopt cargo` with real cargo and rustc, on the example and on small crates."""

import json
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from passopt.launcher.cargo.exclusions import matches
from passopt.launcher.cargo.libraries import keep_members, kept_members
from passopt.launcher.cargo.linking import SymbolImage
from passopt.launcher.cargo.rustc_call import RustcCall
from passopt.objects.object_file import read_object

EXAMPLE = Path(__file__).parents[4] / "examples/cargo"
CORTEX_M, RISCV = "thumbv7em-none-eabihf", "riscv32imac-unknown-none-elf"
REPORT = "line 4: Checksum { found: 6e }\nline 6: Syntax\nheat:  -4 to  17\nwind:  12 to  31\n"
MANIFEST = 'package = { name = "weather", version = "0.1.0", edition = "2024" }\n'
UNWINDING = """
struct Guard(u32);
impl Drop for Guard {
    fn drop(&mut self) { print!("{} ", self.0) }
}
#[inline(never)]
#[allow(unconditional_recursion)]
fn climb(steps: &[u32]) -> u32 {
    let _guard = Guard(steps[0]);
    steps.iter().map(|step| step * 3).sum::<u32>() + climb(&steps[1..])
}
fn main() {
    std::panic::set_hook(Box::new(|_| print!("panic ")));
    let steps: Vec<u32> = env!("STEPS").split(',').filter_map(|word| word.parse().ok()).collect();
    println!("{} {}", std::panic::catch_unwind(|| climb(&steps)).is_err(), answer::answer!());
}
"""
MACRO = """use proc_macro::TokenStream;
#[proc_macro] pub fn answer(_: TokenStream) -> TokenStream { "42".parse().unwrap() }"""


@dataclass
class Crate:
    folder: Path
    passopt: str
    environment: dict[str, str]
    target: str = ""

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def run(self, *words, status=0, **variables):
        environment = self.environment | variables
        done = subprocess.run(words, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, done.stderr
        return done

    def plain(self, command="build", *words, launcher=(), **options):
        target = [f"--target={self.target}"] * bool(self.target)
        return self.run(*launcher, "cargo", command, "--release", *target, *words, **options)

    def launched(self, *words, **options):
        return self.plain(*words, launcher=[self.passopt], **options)

    @property
    def image(self):
        return read_object(Path(self.folder, "target", self.target, "release/weather").read_bytes())

    @property
    def stats(self):
        return json.loads(self.run(self.passopt, "stats", "--json").stdout)


def sizes(image, pattern):
    found = sorted(size for name, size in image.functions.items() if matches(pattern, name))
    assert found
    return found


@pytest.fixture
def crate(tmp_path, needs, passopt_command):
    needs("cargo", "rustc")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("CARGO_TARGET", "RUSTFLAGS"))}
    own = {"PASSOPT_CACHE_DIR": str(tmp_path / "cache"), "PASSOPT_EFFORT": "fast", "PASSOPT_STRICT": "1"}
    return Crate(tmp_path / "the café", passopt_command, kept | own)


@pytest.fixture
def firmware(crate, needs):
    """Returns the example, set up for a target."""

    def for_target(target, emulator):
        words = [f"--sysroot={each}" for each in filter(None, [os.environ.get("PASSOPT_TEST_RUST_SYSROOT")])]
        asking = ["rustc", f"--target={target}", "--print=target-libdir", *words]
        needs(emulator, subprocess.check_output(asking, text=True).strip())
        shutil.copytree(EXAMPLE, crate.folder, ignore=shutil.ignore_patterns("target"))
        crate.environment[f"CARGO_TARGET_{target.upper().replace('-', '_')}_RUSTFLAGS"] = " ".join(words)
        crate.target = target
        return crate

    return for_target


def test_firmware_is_smaller_stays_fresh_and_comes_again_from_the_cache_and_from_its_plan(firmware, tmp_path):
    crate = firmware(CORTEX_M, "qemu-system-arm")
    crate.plain()
    plain = crate.image
    assert crate.launched("run", PASSOPT_PLANS="record").stderr.endswith(REPORT)
    ours = crate.image
    assert ours.size < plain.size and crate.stats["bytes_saved"] == plain.size - ours.size
    assert sum(sizes(ours, "core::fmt")) < sum(sizes(plain, "core::fmt"))
    assert "Compiling" not in crate.launched(PASSOPT_PLANS="record").stderr

    crate.plain()
    assert crate.image.content == plain.content and "Compiling" not in crate.plain().stderr
    crate.launched()
    assert crate.image.content == ours.content and crate.stats["cache_hits"] == 1

    crate.launched(PASSOPT_PLANS="replay", PASSOPT_CACHE_DIR=str(tmp_path / "other"))
    assert crate.image.content == ours.content
    shutil.rmtree(crate.folder / "passopt-plans")
    assert "has no plan" in crate.launched(PASSOPT_PLANS="replay", status=101).stderr


def test_without_lto_the_workspaces_library_is_smaller_too_and_the_map_is_of_the_image(firmware):
    crate = firmware(RISCV, "qemu-riscv32")
    crate.environment |= {"CARGO_PROFILE_RELEASE_LTO": "false", "CARGO_PROFILE_RELEASE_CODEGEN_UNITS": "16"}
    crate.environment["CARGO_TARGET_RISCV32IMAC_UNKNOWN_NONE_ELF_RUSTFLAGS"] += " -Clink-arg=-Map=image.map"
    crate.plain()
    plain = crate.image
    assert ".rlib(weather" in (crate.folder / "image.map").read_text()
    assert crate.launched("run").stderr.endswith(REPORT)
    assert crate.image.size < plain.size and ".rlib(weather" not in (crate.folder / "image.map").read_text()
    assert "Compiling" not in crate.launched().stderr


def test_an_excluded_function_keeps_its_code_where_it_was_inlined(firmware):
    crate = firmware(RISCV, "qemu-riscv32")
    crate.launched(PASSOPT_PLANS="replay", PASSOPT_STRICT="0")  # no search, and a library with no line tables
    plain = crate.image
    functions = 'exclude.functions = ["weather::checksum", "Formatter::pad_integral", "wether"]\n'
    crate.write({"passopt.toml": functions + 'exclude.files = ["src/board.rs", "src/bored.rs"]'})
    said = crate.launched("run").stderr
    assert said.endswith(REPORT) and said.count("matches no function") == 1 and "'wether'" in said
    assert said.count("matches no source") == 1 and "'src/bored.rs'" in said
    assert not any(matches("checksum", name) for name in plain.functions) and crate.image.size < plain.size
    for holder in ("weather::report", "Formatter::pad_integral"):
        assert sizes(crate.image, holder) == sizes(plain, holder)


def test_a_smaller_program_still_unwinds_and_the_builds_tools_pass_through(crate):
    profile = 'profile.release = { opt-level = "s", build-override.opt-level = "s" }\n'
    crate.write(
        {
            "Cargo.toml": MANIFEST + profile + 'dependencies.answer.path = "answer"\nworkspace = {}',
            "build.rs": 'fn main() { println!("cargo::rustc-env=STEPS=1,2,3") }',
            "src/main.rs": UNWINDING,
            "answer/Cargo.toml": MANIFEST.replace("weather", "answer") + "lib.proc-macro = true",
            "answer/src/lib.rs": MACRO,
        }
    )
    expected, plain = crate.plain("run").stdout, crate.image
    assert crate.launched("run", PASSOPT_KEEP_SPEED="0").stdout == expected == "panic 3 2 1 true 42\n"
    assert crate.image.size < plain.size and crate.stats["calls"] == 1


def test_a_profile_for_speed_passes_through_with_the_users_own_wrapper(crate):
    wrapper = '#!/bin/sh\necho "$@" >> "$0.log"\nexec "$@"\n'
    config = 'build.rustc-wrapper = "tools/wrap"\nalias.small = "build --release"'
    crate.write({"Cargo.toml": MANIFEST, "src/main.rs": "fn main() {}", "tools/wrap": wrapper})
    crate.plain()
    plain = crate.image
    crate.write({".cargo/config.toml": config})
    (crate.folder / "tools/wrap").chmod(0o755)
    crate.run(crate.passopt, "cargo", "small")
    assert "src/main.rs" in (crate.folder / "tools/wrap.log").read_text()
    assert crate.image.content == plain.content and sum(crate.stats["passed_through"].values()) == 1


def test_what_it_cannot_work_on_is_built_with_a_warning_or_fails_strict_mode(crate):
    manifest = MANIFEST + 'profile.release.opt-level = "z"\n'
    crate.write({"Cargo.toml": manifest, "src/main.rs": "fn main() {}"})
    words = ("rustc", "--", "--emit=asm")
    assert "--emit=asm describes rustc's own code" in crate.launched(*words, status=101).stderr
    assert "is left as it is" in crate.launched(*words, PASSOPT_STRICT="0").stderr and crate.image.size


@pytest.mark.parametrize("place", ["src/bus", "../the driver"])
def test_an_exclusion_that_the_workspace_does_not_show_is_not_missed(crate, place):
    crate.write(
        {
            "Cargo.toml": MANIFEST + 'profile.release.opt-level = "z"\ndependencies.driver.path = "../the driver"',
            "src/main.rs": "mod bus; fn main() {}",
            "src/bus/mod.rs": "",
            "../the driver/Cargo.toml": MANIFEST.replace("weather", "driver"),
            "../the driver/src/lib.rs": "",
            f"{place}/passopt.toml": 'exclude.functions = ["delay"]',
        }
    )
    assert "put them in the workspace's passopt.toml" in crate.launched(status=101).stderr


def test_a_dependency_that_is_also_a_staticlib_passes_strict_mode(crate):
    profile = 'profile.release.package.answer.opt-level = "z"\n'
    crate.write(
        {
            "Cargo.toml": MANIFEST + profile + 'dependencies.answer.path = "answer"',
            "src/lib.rs": "",
            "answer/Cargo.toml": MANIFEST.replace("weather", "answer") + 'lib.crate-type = ["rlib", "staticlib"]',
            "answer/src/lib.rs": "",
        }
    )
    assert "passopt" not in crate.launched().stderr


def test_a_plugin_gets_no_program_of_a_plain_build_and_a_relative_cache_is_the_users(crate):
    plugin = "#!/bin/sh\nexec cargo build --release\n"
    crate.write({"Cargo.toml": MANIFEST, "src/main.rs": "fn main() {}", "tools/cargo-pack": plugin})
    (crate.folder / "tools/cargo-pack").chmod(0o755)
    crate.plain()
    crate.folder /= "tools"
    crate.environment |= {"PATH": f"{crate.folder}:{os.environ['PATH']}", "PASSOPT_CACHE_DIR": "cache"}
    assert "Compiling" in crate.run(crate.passopt, "cargo", "pack").stderr
    assert crate.stats["calls"] == 1


def test_the_test_programs_of_one_crate_name_have_plans_of_their_own(crate):
    crate.write({"Cargo.toml": MANIFEST + 'profile.release.opt-level = "z"', "src/main.rs": "", "src/lib.rs": ""})
    said = crate.launched("test", "--no-run", PASSOPT_PLANS="replay", PASSOPT_STRICT="0").stderr
    assert "weather-src-lib has no plan" in said and "weather-src-main has no plan" in said


def test_a_librarys_ir_is_kept_when_sccache_has_seen_the_library(tmp_path, needs, monkeypatch):
    needs("rustc", "sccache")
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("SCCACHE_SERVER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("SCCACHE_DIR", str(tmp_path / "sccache"))
    monkeypatch.setenv("SCCACHE_CONF", str(tmp_path / "none"))
    (source := tmp_path / "lib.rs").write_text("#[inline(never)] pub fn next(x: u32) -> u32 { x + 1 }")
    options = "--crate-name=a --crate-type=lib --emit=dep-info,link -Copt-level=z -Cembed-bitcode=no".split()
    call = RustcCall(["sccache", "rustc", *options, str(source), f"--out-dir={tmp_path}"])
    subprocess.run(["sccache", "--start-server"], check=True, timeout=60)
    try:
        subprocess.run(call.words, check=True, timeout=300)
        assert keep_members(call) == keep_members(call) == 0 and kept_members(call.archive)
    finally:
        subprocess.run(["sccache", "--stop-server"], check=True, timeout=60)


@pytest.mark.parametrize(("section", "is_alike"), [('.rodata.cst4,"aM",%progbits,4', True), ('.table,"a"', False)])
def test_shared_constants_may_change_places_and_a_tables_entries_may_not(tmp_path, needs, section, is_alike):
    def image(names):
        entries = "".join(f".globl {name}\n{name}: .long {ord(name)}\n.size {name}, 4\n" for name in names)
        subprocess.run(["as", "-o", tmp_path / "o"], input=f".section {section}\n{entries}", text=True, check=True)
        subprocess.run(["ld", "-e0", tmp_path / "o", "-o", tmp_path / "image"], check=True)
        return SymbolImage((tmp_path / "image").read_bytes(), [read_object((tmp_path / "o").read_bytes())])

    needs("as", "ld")
    assert (image("ab").difference_from(image("ba")) is None) == is_alike


def test_errors_are_rustcs_own_and_a_bad_setting_is_one_line(crate):
    crate.write({"Cargo.toml": MANIFEST + 'profile.release.opt-level = "z"', "src/main.rs": "fn main() { 1 }"})
    assert crate.launched(status=101).stderr == crate.plain(status=101).stderr
    crate.write({"passopt.toml": 'effort = "most"'})
    (line,) = crate.launched(status=1).stderr.splitlines()
    assert "bad value for effort" in line
    crate.write({"passopt.toml": "", ".cargo/config.toml": "["})
    (line,) = crate.launched(status=1, CARGO_TERM_COLOR="always").stderr.splitlines()
    assert "config.toml" in line and line.isprintable()
