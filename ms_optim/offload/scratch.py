"""A private file that cannot outlive its process."""

import errno
import os
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from ..files import PathLike


class ScratchFile:
    """`size` bytes of zeros, reserved on disk. It has no name, so even SIGKILL leaves nothing."""

    def __init__(self, directory: PathLike | None, size: int) -> None:
        self.directory = os.path.abspath(tempfile.gettempdir() if directory is None else directory)
        with self._naming_directory():
            os.makedirs(self.directory, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.directory) as file:
                self.descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self.descriptor)
        self.size = 0
        self.grow(size)
        if file_system(self.directory) in ("tmpfs", "ramfs", "devtmpfs"):
            warnings.warn(
                f"{self.directory!r} is itself in memory (tmpfs), so moving data there frees "
                "none; give a directory on a disk",
                stacklevel=2,
            )

    def grow(self, more: int) -> None:
        """Reserve `more` bytes."""
        with self._naming_directory():
            # Asking for more than there is would fill the disk before it failed.
            if more > psutil.disk_usage(self.directory).free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if more:
                os.posix_fallocate(self.descriptor, self.size, more)
        self.size += more

    def read(self, offset: int, into: np.ndarray) -> None:
        with self._naming_directory():
            _transfer(os.preadv, self.descriptor, into, offset)

    def write(self, offset: int, array: np.ndarray) -> None:
        with self._naming_directory():
            _transfer(os.pwritev, self.descriptor, np.ascontiguousarray(array), offset)

    def error(self, code: int, consequence: str = "") -> OSError:
        """The exception for a failure of this file."""
        place = f"the scratch file in {self.directory!r}"
        return OSError(code, f"{os.strerror(code)}: {place}{consequence}")

    @contextmanager
    def _naming_directory(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.error(error.errno or errno.EIO) from None


def file_system(directory: str) -> str:
    """The type of the file system that holds `directory`."""
    path = Path(directory).resolve()
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[folder] for folder in (path, *path.parents) if folder in types), "")


def _transfer(move: Callable[..., int], descriptor: int, array: np.ndarray, offset: int) -> None:
    rest = array.reshape(-1).view(np.uint8).data
    while rest:
        count = move(descriptor, [rest], offset)
        if not count:  # the file has been cut short
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        rest, offset = rest[count:], offset + count
