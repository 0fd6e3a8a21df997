"""What this machine offers the kernels: cores, caches and a BLAS."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

BLAS_KINDS = ("onednn", "openblas")


def thread_count() -> int:
    """This rank's share of its cores and its container's CPU quota, within `OMP_NUM_THREADS`."""
    cores, ranks = os.sched_getaffinity(0), other_local_ranks()
    rivals = sum(not cores.isdisjoint(theirs) for theirs in ranks)
    shares = [len(cores) // (1 + rivals), *(quota // (1 + len(ranks)) for quota in quotas())]
    limits = [max(share, 1) for share in shares]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]))
    return min(limit for limit in limits if limit > 0)


def other_local_ranks() -> list[set[int]]:
    """The cores that each other worker of this `msrun` job on this machine may use.

    `msrun` tells a worker the size of the world, but not how many of them it has started here.
    """
    if os.environ.get("MS_ROLE") != "MS_WORKER":
        return []
    job = {name: os.environ.get(name) for name in ("MS_ROLE", "MS_SCHED_HOST", "MS_SCHED_PORT")}
    # By device, since a worker's children, such as its data loaders, inherit its environment.
    found: dict[str | None, set[int]] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            theirs = process.environ()
            if all(theirs.get(name) == value for name, value in job.items()):
                found.setdefault(theirs.get("DEVICE_ID"), set(process.cpu_affinity()))
    return [cores for device, cores in found.items() if device != os.environ.get("DEVICE_ID")]


def quotas(root: Path = Path("/")) -> Iterator[int]:
    """The CPU quota, in cores rounded up, of the process's control group and each one above it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # no such file, or the quota is "max"
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    yield math.ceil(int(quota) / int(period))


def cache_sizes(root: Path = Path("/")) -> tuple[int, int]:
    """The bytes of a core's level-1 data cache and level-2 cache. Skylake's, where none is told."""
    sizes = {1: 32 << 10, 2: 1 << 20}
    for folder in root.glob(f"sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}/cache/*"):
        with suppress(OSError, ValueError):
            kind, level, size = ((folder / name).read_text() for name in ("type", "level", "size"))
            if kind.strip() != "Instruction" and (kibibytes := int(size.strip().rstrip("K"))) > 0:
                sizes[int(level)] = kibibytes << 10
    return sizes[1], sizes[2]


def cpu_info(key: str) -> str:
    """The first processor's entry `key` in /proc/cpuinfo, or ""."""
    with suppress(OSError), open("/proc/cpuinfo") as file:
        for line in file:
            name, _, value = line.partition(":")
            if name.strip() == key:
                return value.strip()
    return ""


def find_sgemm(kind: str) -> Any:
    """Return a BLAS's single-threaded `sgemm`, or raise OSError."""
    if kind == "onednn":
        # MindSpore's build runs on the calling thread unless it is handed a thread pool.
        return _symbol(_open("mindspore", "lib/libdnnl.so*"), "dnnl_sgemm")
    library = _open("scipy_openblas32", "lib/libscipy_openblas*.so")
    _symbol(library, "scipy_openblas_set_num_threads")(1)
    return _symbol(library, "scipy_cblas_sgemm")


def _open(package: str, pattern: str) -> ctypes.CDLL:
    spec = find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in sorted(Path(folder).glob(pattern)):
            return ctypes.CDLL(str(path))
    raise OSError(f"there is no {package}/{pattern}")


def _symbol(library: ctypes.CDLL, name: str) -> Any:
    try:
        return getattr(library, name)
    except AttributeError as error:
        raise OSError(str(error)) from None
