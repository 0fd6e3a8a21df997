"""Stand-ins for Huawei's CANN libraries, which MindSpore's Ascend back end needs in order to load.

Under `MS_SIMULATION_LEVEL=1` that back end launches no kernel, so functions that do nothing are
enough. Their names are read from the installed wheel. Nothing here imports MindSpore.
"""

import hashlib
import importlib.util
import mmap
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

_VERSIONS = ("2.9", "2.10")
_PLUGINS = (
    "libmindspore_ascend.so.2",
    "libmindspore_ops_ascend.so",
    "ascend/libd_collective.so",
    "ascend/libhccl_plugin.so",
    "ascend/libmindspore_ascend_res_manager.so",
    "ascend/libmindspore_graph_ir.so",
)
_RUNTIME, _KERNELS = "libascendcl.so", "libopapi.so"
_PRELOADED = "libpinned_memory.so"
_OPENED_LATER = ("libacl_op_compiler.so", "libacl_tdt_channel.so", "libprofapi.so")
_PYTHON = "opp/built-in/op_impl/ai_core/tbe"
# What MindSpore reads to check the installation.
_FILES = {
    "compiler/version.info": "Version=8.5.0",
    f"{_PYTHON}/hccl/sys_version.py": '__sys_version__ = "8.5.0"',
}
# MindSpore's own stand-in for pinned memory gives none, and reading offloaded state would crash.
_PINNED = "_ZN9mindspore6device6ascend24SimuFuncIaclrtMallocHostIiPvEET_PT0_m"
# The functions whose results MindSpore reads, by the start of their mangled names.
_BODIES = {
    _PINNED: "int {}(void **at, size_t size) {{ return !(*at = calloc(size, 1)); }}",
    "_ZN2ge15OperatorFactory14CreateOperator": "Operator {}() {{ return {{}}; }}",
    "_ZN2ge13StatusFactory8Instance": "void *{}() {{ static Statuses all; return &all; }}",
    "aclrtGetSocName": 'const char *{}() {{ return "Ascend910B1"; }}',  # for jit_level O1's fusion
}
_PRELUDE = """#include <cstdlib>
#include <map>
#include <string>
struct Operator { void *words[3]; };
using Statuses = std::map<unsigned, std::string>;
"""


class BackendUnavailableError(OSError):
    """MindSpore's Ascend back end cannot be loaded on this machine. The message says why."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the Ascend back end cannot run here: {reason}")


def environment() -> dict[str, str]:
    """This process's environment, changed for a child that runs the back end without a device.

    A CANN that the environment names is used as it is. Otherwise the stand-ins are built, once.
    """
    result = {**os.environ, "MS_SIMULATION_LEVEL": "1"}
    if _has_cann():
        return result
    home = _stand_ins()
    paths = {
        "LD_LIBRARY_PATH": home / "lib64",
        "LD_PRELOAD": _PRELOADED,
        "PYTHONPATH": home / _PYTHON,
    }
    for name, first in paths.items():
        result[name] = os.pathsep.join(filter(None, [str(first), result.get(name)]))
    return result | {"ASCEND_HOME_PATH": str(home), "ASCEND_OPP_PATH": str(home / "opp")}


def _has_cann() -> bool:
    folders = [Path(item) for item in os.environ.get("LD_LIBRARY_PATH", "").split(":") if item]
    if home := os.environ.get("ASCEND_HOME_PATH"):
        folders.append(Path(home, "lib64"))
    return any((folder / _RUNTIME).exists() for folder in folders)


def _stand_ins() -> Path:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise BackendUnavailableError(
            f"its stand-ins need x86-64 Linux, not {platform.machine()} {platform.system()}"
        )
    installed = version("mindspore")
    if ".".join(installed.split(".")[:2]) not in _VERSIONS:
        raise BackendUnavailableError(
            f"its stand-ins serve MindSpore {' and '.join(_VERSIONS)}, not {installed}"
        )
    recipe = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ms_optim").absolute()
    # MindSpore looks for a library path that ends in cann/lib64.
    home = cache / f"ascend-{installed}-{recipe}" / "cann"
    if home.exists():
        return home
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
            _build(Path(scratch, "cann"))
            Path(scratch, "cann").rename(home)
    except BackendUnavailableError:
        raise
    except OSError as error:
        if not home.exists():  # or else another process has built them meanwhile
            raise BackendUnavailableError(f"{error}; XDG_CACHE_HOME sets the cache") from error
    return home


def _build(home: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    for tool in (compiler[0], "ldd"):
        if shutil.which(tool) is None:
            raise BackendUnavailableError(f"building its stand-ins needs {tool}, which is missing")
    spec = importlib.util.find_spec("mindspore")
    folder = Path(str(spec and spec.origin)).parent / "lib" / "plugin"
    plugins = [folder / name for name in _PLUGINS]
    if absent := [plugin.name for plugin in plugins if not plugin.exists()]:
        raise BackendUnavailableError(f"this build of MindSpore has no {absent[0]}")
    libraries, symbols = _unresolved(plugins)
    looked_up = {name for plugin in plugins for name in _acl_names(plugin)}
    kernels = {name for name in looked_up if name.startswith("aclnn")}
    kernels |= {f"{name}GetWorkspaceSize" for name in kernels}
    lib = home / "lib64"
    lib.mkdir(parents=True)
    for name, text in _FILES.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(text)

    def link(name: str, functions: Iterable[str], *flags: str) -> None:
        source = _source(functions)
        command = [*compiler, "-shared", "-fPIC", "-o", str(lib / name), "-x", "c++", "-", *flags]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if done.returncode:
            reason = next(iter(done.stderr.strip().splitlines()), f"status {done.returncode}")
            raise BackendUnavailableError(f"{compiler[0]} failed on its stand-ins: {reason}")

    link(_RUNTIME, symbols | (looked_up - kernels))
    link(_KERNELS, kernels)
    link(_PRELOADED, [_PINNED])
    for name in {*libraries, *_OPENED_LATER} - {_RUNTIME, _KERNELS}:
        link(name, (), f"-L{lib}", "-Wl,--no-as-needed", f"-l:{_RUNTIME}")


def _unresolved(plugins: list[Path]) -> tuple[set[str], set[str]]:
    """The libraries and the symbols that the plugins need from CANN."""
    folders = {str(folder) for plugin in plugins for folder in plugin.parents[:2]}
    settings = {**os.environ, "LC_ALL": "C", "LD_LIBRARY_PATH": os.pathsep.join(folders)}
    done = subprocess.run(
        ["ldd", "-r", *plugins], env=settings, capture_output=True, text=True, check=False
    )
    found = done.stdout + done.stderr
    symbols = set(re.findall(r"undefined symbol: (\w+)", found))
    foreign = {name for name in symbols if not re.match(r"_?Py|.*mindspore", name)}
    return set(re.findall(r"(\S+) => not found", found)), foreign


def _acl_names(plugin: Path) -> set[str]:
    """The functions that a plugin may look up as it runs."""
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return {name.decode() for name in re.findall(rb"acl\w+|rt[A-Z]\w+|Msprof\w+", data)}


def _source(functions: Iterable[str]) -> str:
    lines = []
    for name in sorted(functions):
        bodies = (body for start, body in _BODIES.items() if name.startswith(start))
        lines.append('extern "C" ' + next(bodies, "long {}() {{ return 0; }}").format(name))
    return _PRELUDE + "\n".join(lines) if lines else ""
