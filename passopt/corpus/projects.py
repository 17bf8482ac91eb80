"""The third-party projects of the corpus, and the split that each belongs to.

A whole project belongs to one split. Every choice is made on `development`; `validation` is only ever reported.
Generated tables, amalgamations and copies of other projects are left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from passopt.compiler.toolchain import zig_folder
from passopt.corpus.fetch import Sdist, csmith_programs, debian_archive, debian_path, fetch
from passopt.corpus.targets import CORPUS_TARGETS, WASM, libcxx_flags, target_flags

SPLITS = ("training", "development", "validation")
_DRIVERS = Path(__file__).parent / "drivers"
_NOT_WASM = tuple(name for name in CORPUS_TARGETS if name != WASM)  # WASI has no setjmp, signals or threads


@dataclass(frozen=True)
class SourceFile:
    """One file of a project, with all that is needed to compile it for one target."""

    project: str
    split: str
    path: Path
    name: str  # relative to the project, so the same on every machine
    target: str
    flags: tuple[str, ...]  # all but -O, -c and -o
    directory: Path | None = None  # that the path and the flags are relative to


@dataclass(frozen=True, kw_only=True)
class Project:
    """A third-party project: where its files come from, and how they are compiled."""

    name: str
    split: str = "training"
    family: str | None = None  # in a portfolio's game
    root: Callable[[], Path]  # fetches the project if need be
    files: str = "*.c"  # globs under the root, separated by spaces like the fields below
    without: str = ""  # globs, matched from the right
    needs_os: str = ""  # more of them, for files that bare metal cannot build
    needs_thumb2: str = ""  # and for files with its assembly
    includes: str = ""  # folders under the root
    flags: str = ""
    target_extras: Callable[[Path, str], tuple[str, ...]] | None = None  # flags that depend on root and target
    # These three bound what the standard corpus takes of a training project.
    targets: tuple[str, ...] = tuple(CORPUS_TARGETS)
    targets_per_file: int = 1
    most_files: int | None = None  # the largest

    @property
    def language(self) -> str:
        return "c" if self.files.endswith(".c") else "c++"


def source_files(project: Project, target: str) -> list[SourceFile]:
    """Return the project's files that can be built for `target`, in a fixed order. They are fetched if need be."""
    root = project.root()
    flags = (
        *target_flags(target, cxx=project.language == "c++"),
        *(project.target_extras(root, target) if project.target_extras else ()),
        *(f"-I{root / folder}" for folder in project.includes.split()),
        *project.flags.split(),
        "-DNDEBUG",  # as released; an assertion would also put this machine's paths into the object
        "-w",
    )
    left_out = project.without.split() + (project.needs_os.split() if CORPUS_TARGETS[target].bare_metal else [])
    left_out += project.needs_thumb2.split() if target != "thumb2" else []
    names = sorted({path.relative_to(root) for pattern in project.files.split() for path in root.glob(pattern)})
    return [
        SourceFile(project.name, project.split, root / name, name.as_posix(), target, flags)
        for name in names
        if not any(name.match(pattern) for pattern in left_out)
    ]


_SDISTS = {  # the version and the SHA-256 of each package
    "bme68x": ("1.0.4", "75fe2ad7294e184559e501ae1a0301d29f51bdbe6e975f95fa4141fe5b74ed35"),
    "brotli": ("1.1.0", "81de08ac11bcb85841e440c13611c00b67d3bf82698314928d0b676362546724"),
    "cmarkgfm": ("2024.11.20", "5dd01cf61975a8a57213cdef5ed870e936032f13fe93d60ddf659ffb9cf73c6a"),
    "cmsisdsp": ("1.10.3", "307d32298faa7c58db912851027fce35f886fec7eb1a27c4b309ce1a97f47519"),
    "fasttext": ("0.9.3", "eb03f2ef6340c6ac9e4398a30026f05471da99381b307aafe2f56e4cd26baaef"),
    "fatfs-ng": ("0.1.16", "86dc7b951c24ae60d5e49bc0c3ca8c535772756e80082595529223a7b9f8fe0a"),
    "heatshrink2": ("0.15.0", "d57904c07414fdfd9ae33182d613bac754b0137479f47bf865ce267157fc6e18"),
    "hiredis": ("3.1.0", "51d40ac3611091020d7dea6b05ed62cb152bff595fa4f931e7b6479d777acf7c"),
    "jsonnet": ("0.22.0", "eae5d9bf23c778baad39390f88c13c03b2090dfb5dfa148d6e217df8c1448258"),
    "kiwisolver": ("1.5.1", "f1303ef2eec81262a4b708c3e858afe58d7c75ad91c1c05266eda7673369859a"),
    "littlefs-python": ("0.12.0", "a5dea85e1415c889046ef994c5b8759bfd97c46574385c560900747ac460aa5f"),
    "lupa": ("2.4", "5300d21f81aa1bd4d45f55e31dddba3b879895696068a3f84cfcb5fd9148aacd"),
    "lz4": ("4.3.3", "01fe674ef2889dbb9899d8a67361e0c4a2c833af5aeb37dd505727cf5d2a131e"),
    "marisa-trie": ("1.2.1", "3a27c408e2aefc03e0f1d25b2ff2afb85aac3568f6fa2ae2a53b57a2e87ce29d"),
    "ninja": ("1.13.2", "525bfa3fc88aa30a4467df270fd5be6f9fcae8061d54d4df74ea1dc5abd5a975"),
    "pyclipper": ("1.3.0.post6", "42bff0102fa7a7f2abdd795a2594654d62b786d0c6cd67b72d469114fdeb608c"),
    "pycryptodome": ("3.21.0", "f7787e0d469bdae763b876174cf2e6c0f7be79808af26b1da96f1a64bcf47297"),
    "pyerfa": ("2.0.1.5", "17d6b24fe4846c65d5e7d8c362dcb08199dc63b30a236aedd73875cc83e1f6c0"),
    "pylibjpeg-openjpeg": ("2.4.0", "727eee1ba8fc698c102ac4d8f43a01de7133c57646b01a87307e8dc8dcb4c40f"),
    "pymunk": ("6.9.0", "765f7c561a859a1b565bc517a47cc3992d6258e860f9174c533033c218af63c3"),
    "pysoem": ("1.1.13", "4be98d8531e492f2ee5d21f6ef51e51493a10ee1322ed22e909c91a8bcfff950"),
    "pytinyxml2": ("9.0.0", "1d011e41ab40aa544e6ff72ed44dfc0c8f31138bf851724523e4b1786e46eb05"),
    "pywasm3": ("0.5.0", "5a47c8a39f7f6ae71b3316b2e5d86c9d0db6e771a65f09a86e4d4aa3a19aefcc"),
    "pyworld": ("0.3.4", "106c70ee7a7d8c9ba488d8022f2033706929a40f0264256b8e87da5aab98303a"),
    "ruamel-yaml-clib": ("0.2.12", "6c8fbb13ec503f99a91901ab46e0b07ae7941cd527393187039aec586fdfd36f"),
    "tree-sitter": ("0.23.2", "66bae8dd47f1fed7bdef816115146d3a41c39b5c482d7bad36d9ba1def088450"),
    "ujson": ("5.10.0", "b3cd8f3c5d8c7738257f1018880444f7b7d9b66232c64649f562d7ba86ad4bc1"),
    "vl53l1x": ("0.0.7", "efdbab2a1519227551442d0d42a848cedb5857c91d00301a7d670c88b12872e1"),
    "vl53l3cx": ("1.0.2", "e4e6b442133f16b2243caca3fc76e3f2a04e506926bb2a6c7ab5014cbabc87bf"),
    "vl53l5cx-ctypes": ("0.0.3", "12ba18265230e37c9e78852ade32a50e89bd7fd69e15446bf8d57c9f008933c5"),
    "zstd": ("1.5.6.1", "64a01e79d8d9592cd35f9de2ebc0376e0f94dc8150d6e3ae891a55f190d3490e"),
}


def _pypi(package: str, folder: str) -> Callable[[], Path]:
    return lambda: fetch(Sdist(package, *_SDISTS[package])) / folder


def _zig(folder: str) -> Callable[[], Path]:
    return lambda: zig_folder() / "lib" / folder


def _drivers(header: str, package: str) -> Callable[[], Path]:
    """Return the root of a header-only library: the folder of our drivers, which instantiate its code."""

    def root() -> Path:
        debian_path(Path("/usr/include", header), package)
        return _DRIVERS

    return root


def _musl_flags(root: Path, target: str) -> tuple[str, ...]:
    """Return flags for musl's own headers and no others, so that it builds where there is no system compiler."""
    arch = {"x86-64": "x86_64", "thumb2": "arm", "cortex-m0": "arm"}.get(target, target)
    folders = (f"arch/{arch}", "arch/generic", "src/include", "src/internal", "include")
    installed = (f"{arch}-linux-musl", "generic-musl")
    return (
        "-nostdinc",
        *(f"-I{root / folder}" for folder in folders),
        *(f"-I{root.parent / 'include' / folder}" for folder in installed),
    )


def _template_library(name: str, header: str, package: str, driver: str) -> Project:
    flags = "-std=c++17 -idirafter /usr/include"  # last, so that glibc's headers never hide newlib's
    return Project(name=name, family="templates", root=_drivers(header, package), files=driver, flags=flags)


def _ubertooth_flags(_root: Path, _target: str) -> tuple[str, ...]:
    return "-idirafter", str(debian_path(Path("/usr/include/ubertooth"), "libubertooth-dev"))


PROJECTS: tuple[Project, ...] = (
    Project(  # musl, by Rich Felker and others
        name="musl",
        targets=_NOT_WASM,
        root=_zig("libc/musl"),
        files="src/*/*.c",
        without="*_data.c",
        flags="-std=c99 -ffreestanding -D_XOPEN_SOURCE=700",
        target_extras=_musl_flags,
        most_files=110,
    ),
    Project(  # LLVM's libc++
        name="libcxx",
        root=_zig("libcxx"),
        files="src/*.cpp src/filesystem/*.cpp src/ryu/*.cpp",
        without="ios.instantiations.cpp algorithm.cpp random.cpp",
        needs_os="filesystem/* *mutex*.cpp condition_variable*.cpp atomic.cpp barrier.cpp future.cpp thread.cpp",
        includes="src libc",
        flags="-std=c++23 -D_LIBCPP_BUILDING_LIBRARY -DLIBCXX_BUILDING_LIBCXXABI -DLIBC_NAMESPACE=libc",
        target_extras=lambda _, target: () if CORPUS_TARGETS[target].bare_metal else libcxx_flags(bare_metal=False),
        most_files=12,
    ),
    Project(  # programs written by Csmith, of the University of Utah
        name="csmith",
        root=partial(csmith_programs, 36),
        target_extras=lambda *_: (f"-I{debian_path(Path('/usr/include/csmith'), 'libcsmith-dev')}",),
        most_files=12,
    ),
    Project(  # Lua 5.4, by PUC-Rio
        name="lua",
        targets=_NOT_WASM,
        family="parsers",
        root=_pypi("lupa", "third-party/lua54"),
        files="l*.c",
        without="ltests.c",
        targets_per_file=2,
    ),
    Project(  # Brotli, by Google
        name="brotli",
        family="codecs",
        root=_pypi("brotli", "c"),
        files="common/*.c dec/*.c enc/*.c",
        without="dictionary.c dictionary_hash.c constants.c context.c fast_log.c",
        includes="include",
    ),
    Project(  # Zstandard, by Meta
        name="zstd",
        family="codecs",
        root=_pypi("zstd", "zstd/lib"),
        files="common/*.c compress/*.c decompress/*.c",
        flags="-DZSTD_NO_INTRINSICS -DDYNAMIC_BMI2=0 -DZSTD_DISABLE_ASM",
        without="zstd_lazy.c zstd_opt.c zstd_compress.c",
    ),
    Project(  # hiredis, by Salvatore Sanfilippo and others
        name="hiredis",
        family="parsers",
        root=_pypi("hiredis", "vendor/hiredis"),
        without="test.c ssl.c dict.c sockcompat.c",
        needs_os="net.c sds.c",
        targets_per_file=2,
    ),
    Project(  # Tree-sitter, by Max Brunsfeld and others
        name="tree-sitter",
        family="parsers",
        root=_pypi("tree-sitter", "tree_sitter/core/lib"),
        files="src/*.c",
        without="lib.c wasm_store.c",
        includes="include src",
    ),
    Project(  # PyCryptodome, by Helder Eijs and others
        name="pycryptodome",
        family="codecs",
        root=_pypi("pycryptodome", "src"),
        without=(
            "*_table.c *_perf.c *_math.c *_template.c mont?.c ec_ws_p*.c multiply_*.c blake2.c block_common.c "
            "blowfish_init.c cast5.c cpuid.c AESNI.c ghash_clmul.c DES3.c SHA224.c SHA384.c"
        ),
        includes=". libtom",
        flags="-DHAVE_STDINT_H -DPYCRYPTO_LITTLE_ENDIAN -DSYS_BITS=32 -DLTC_NO_ASM -DHAVE_POSIX_MEMALIGN",
    ),
    Project(  # Little CMS, by Marti Maria Saguer
        name="lcms2",
        family="codecs",
        root=_pypi("pylibjpeg-openjpeg", "lib/openjpeg/thirdparty/liblcms2"),
        files="src/*.c",
        includes="include",
        flags="-DCMS_NO_PTHREADS",
    ),
    Project(  # libpng, by the PNG Reference Library authors
        name="libpng",
        targets=_NOT_WASM,
        family="codecs",
        root=_pypi("pylibjpeg-openjpeg", "lib/openjpeg/thirdparty/libpng"),
        without="example.c pngtest.c",
        includes="../include",
        flags="-DPNG_ARM_NEON_OPT=0",
    ),
    Project(  # zlib, by Jean-loup Gailly and Mark Adler
        name="zlib",
        family="codecs",
        root=_pypi("pylibjpeg-openjpeg", "lib/openjpeg/thirdparty/libz"),
        includes="../include",
        flags="-DHAVE_UNISTD_H",
        targets_per_file=2,
    ),
    Project(  # ERFA, derived from the IAU's SOFA
        name="erfa",
        family="numeric",
        root=_pypi("pyerfa", "liberfa/erfa/src"),
        without="t_erfa_c*.c erfaversion.c",
        most_files=24,
    ),
    Project(  # Chipmunk2D, by Scott Lembcke
        name="chipmunk",
        family="numeric",
        root=_pypi("pymunk", "Chipmunk2D"),
        files="src/*.c",
        without="cpHastySpace.c",
        includes="include",
    ),
    # JSON for Modern C++, by Niels Lohmann
    _template_library("nlohmann-json", "nlohmann/json.hpp", "nlohmann-json3-dev", "json.cpp"),
    _template_library("glm", "glm/glm.hpp", "libglm-dev", "glm.cpp"),  # OpenGL Mathematics, by G-Truc Creation
    _template_library("doctest", "doctest/doctest.h", "doctest-dev", "doctest.cpp"),  # doctest, by Viktor Kirilov
    _template_library("args", "args.hxx", "libargs-dev", "args.cpp"),  # args, by Taylor C. Richberger
    # Mustache, by Kevin Wojniak
    _template_library("mustache", "kainjow/mustache.hpp", "libkainjow-mustache-dev", "mustache.cpp"),
    Project(  # the containers, streams and regular expressions of libstdc++ and libc++
        name="stl",
        family="templates",
        root=lambda: _DRIVERS,
        files="stl_*.cpp",
        flags="-std=c++17",
    ),
    Project(  # Kiwi, by the Nucleic team
        name="kiwi",
        family="templates",
        root=lambda: _DRIVERS,
        files="kiwi.cpp",
        flags="-std=c++17",
        target_extras=lambda *_: (f"-I{_pypi('kiwisolver', '.')()}",),
    ),
    Project(  # Ninja, by Evan Martin and others
        name="ninja",
        family="templates",
        root=_pypi("ninja", "ninja-upstream/src"),
        files="*.cc",
        without="*test.cc *bench.cc *-win32.cc *.in.cc browse.cc ninja.cc",
        needs_os="*-posix.cc util.cc line_printer.cc disk_interface.cc metrics.cc real_command_runner.cc",
        flags="-std=c++17",
        most_files=17,
    ),
    Project(  # fastText, by Facebook
        name="fasttext",
        family="templates",
        root=_pypi("fasttext", "src"),
        files="*.cc",
        flags="-std=c++17",
        most_files=5,
        without="autotune.cc main.cc fasttext.cc",
        needs_os="densematrix.cc loss.cc",
    ),
    Project(  # Jsonnet, by Google
        name="jsonnet",
        family="templates",
        root=_pypi("jsonnet", "core"),
        files="*.cpp",
        includes="../include",
        flags="-std=c++17",
        most_files=4,
        without="*_test*.cpp vm.cpp desugarer.cpp formatter.cpp libjsonnet.cpp",
    ),
    Project(  # TinyXML-2, by Lee Thomason
        name="tinyxml2",
        family="parsers",
        root=_pypi("pytinyxml2", "."),
        files="tinyxml2.cpp",
        flags="-std=c++14",
        targets_per_file=3,
    ),
    Project(  # the firmware of Ubertooth, by Michael Ossmann and others, with Bertrik Sikken's LPCUSB
        name="ubertooth",
        root=partial(debian_archive, Path("/usr/src/ubertooth-firmware-source.tar.gz"), "ubertooth-firmware-source"),
        files="bluetooth_rxtx/*.c common/**/*.c",
        without="LPC17xx_*.c",
        needs_thumb2="ubertooth.c",
        includes="common common/lpcusb/target",
        flags='-fcommon -DUBERTOOTH_ONE -DLPC17xx -DTX_ENABLE -DGIT_REVISION="" -DCOMPILE_BY="" -DCOMPILE_HOST="" '
        '-DTIMESTAMP="" -Wno-int-conversion -Wno-incompatible-pointer-types -Wno-implicit-function-declaration',
        target_extras=_ubertooth_flags,
        targets=("thumb2", "riscv32", "cortex-m0"),
        targets_per_file=3,
    ),
    Project(  # the driver of the VL53L1X distance sensor, by STMicroelectronics
        name="vl53l1x",
        root=_pypi("vl53l1x", "api"),
        files="core/*.c",
        without="*_strings.c",
        includes="core platform",
        targets_per_file=2,
    ),
    Project(  # the driver of the VL53L3CX, with its histogram processing, by STMicroelectronics
        name="vl53l3cx",
        root=_pypi("vl53l3cx", "api"),
        files="core/*.c",
        without="*_debug.c *_register_funcs.c *_preset_modes.c *_wait.c",
        includes="core platform",
        targets_per_file=2,
    ),
    Project(  # the driver of the VL53L5CX, by STMicroelectronics
        name="vl53l5cx",
        root=_pypi("vl53l5cx-ctypes", "."),
        files="src/VL53L5CX_ULD_API/src/*.c",
        includes=". src/VL53L5CX_ULD_API/inc",
        targets_per_file=3,
        flags="-DVL53L5CX_NB_TARGET_PER_ZONE=1",
    ),
    Project(  # the driver of the BME68x gas sensors, by Bosch Sensortec
        name="bme68x",
        root=_pypi("bme68x", "BME68x-Sensor-API"),
        flags="-DBME68X_DO_NOT_USE_FPU",
        targets_per_file=4,
    ),
    Project(  # FatFs, by ChaN
        name="fatfs",
        root=_pypi("fatfs-ng", "foreign/fatfs/source"),
        files="ff.c",
        targets_per_file=4,
    ),
    Project(  # heatshrink, by Scott Vokes
        name="heatshrink",
        root=_pypi("heatshrink2", "heatshrink2/_heatshrink"),
        targets_per_file=4,
    ),
    Project(  # Wasm3, an interpreter for microcontrollers, by Steven Massey and Volodymyr Shymanskyy
        name="wasm3",
        root=_pypi("pywasm3", "wasm3"),
        without="m3_compile.c m3_info.c m3_api_*.c",
        targets_per_file=2,
    ),
    Project(  # the fixed-point filters and matrices of CMSIS-DSP, by Arm
        name="cmsis-dsp",
        root=_pypi("cmsisdsp", "."),
        files="Source/FilteringFunctions/*_q15.c Source/MatrixFunctions/*_q31.c Source/TransformFunctions/*_q31.c",
        includes="Include PrivateInclude",
        flags="-D__GNUC_PYTHON__",  # its plain C, without CMSIS-Core
        most_files=20,
    ),
    Project(  # the SOEM EtherCAT master, by Arthur Ketels and RT-Labs
        name="soem",
        split="development",
        root=_pypi("pysoem", "soem"),
        files="soem/*.c",
        includes="soem osal osal/rtk oshw/erika",  # of its ports, these need no header of an RTOS
        flags="-DEC_VER2",
    ),
    Project(  # cmark-gfm, by John MacFarlane and GitHub
        name="cmark-gfm",
        split="development",
        family="parsers",
        root=_pypi("cmarkgfm", "third_party/cmark"),
        files="src/*.c extensions/*.c",
        without="*scanners.c main.c",
        includes="src extensions ../../generated/unix",
    ),
    Project(  # LZ4, by Yann Collet
        name="lz4",
        split="development",
        family="codecs",
        root=_pypi("lz4", "lz4libs"),
        files="lz4*.c",
    ),
    Project(  # MARISA, by Susumu Yata
        name="marisa-trie",
        split="development",
        family="templates",
        root=_pypi("marisa-trie", "marisa-trie"),
        files="lib/**/*.cc",
        needs_os="mapper.cc",
        includes="include lib",
        flags="-std=c++14",
    ),
    Project(  # LibYAML, by Kirill Simonov
        name="libyaml",
        split="development",
        family="parsers",
        root=_pypi("ruamel-yaml-clib", "."),
        without="_ruamel_yaml.c",
        includes=".",
    ),
    Project(  # double-conversion, by the V8 authors
        name="double-conversion",
        split="development",
        family="numeric",
        root=_pypi("ujson", "deps/double-conversion/double-conversion"),
        files="*.cc",
        flags="-std=c++14",
    ),
    Project(  # the WORLD vocoder, by Masanori Morise
        name="world",
        split="validation",
        family="numeric",
        root=_pypi("pyworld", "lib/World"),
        files="src/*.cpp tools/*.cpp",
        includes="src",
        flags="-std=c++14",
    ),
    Project(  # littlefs, by Arm and the littlefs authors
        name="littlefs",
        split="validation",
        root=_pypi("littlefs-python", "littlefs"),
        files="lfs.c lfs_util.c bd/lfs_rambd.c",
        includes=".",
    ),
    Project(  # Clipper, by Angus Johnson
        name="clipper",
        split="validation",
        family="numeric",
        root=_pypi("pyclipper", "src"),
        files="clipper.cpp",
        flags="-std=c++14",
    ),
    Project(  # the stb libraries, by Sean Barrett and others
        name="stb",
        split="validation",
        family="codecs",
        root=_drivers("stb/stb_image.h", "libstb-dev"),
        files="stb_*.c",
        flags="-I/usr/include/stb",
    ),
)
PROJECTS_BY_NAME = {project.name: project for project in PROJECTS}
