"""Locks on files. The system releases them when their process dies, however it dies."""

import errno
import logging
import os
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_log = logging.getLogger("ms_optim")
_PATIENCE = 60  # seconds
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF)


class Lock:
    """Waits for a lock on the file at `path`. Use it in a `with` block.

    Its holder may delete the file. Those who waited then start again: they create a new file if
    `create`, and otherwise raise FileNotFoundError.

    Attributes:
        file: The open file.
        held: False where the file system has no locks.
    """

    def __init__(self, path: Path, *, shared: bool = False, create: bool = False) -> None:
        while True:
            self.file = os.fdopen(_open(path, shared, create), "r+b", buffering=0)
            try:
                self.held = _acquire(self.file.fileno(), path, shared)
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(self.file.fileno()), path.stat()):
                        return
            except BaseException:
                self.file.close()
                raise
            self.file.close()

    def __enter__(self) -> "Lock":
        return self

    def __exit__(self, *_: object) -> None:
        if self.held:  # Closing alone would leave the lock with any child forked meanwhile.
            with suppress(OSError):
                fcntl.flock(self.file, fcntl.LOCK_UN)
        self.file.close()


def _open(path: Path, shared: bool, create: bool) -> int:
    if shared:
        return os.open(path, os.O_RDONLY)
    try:
        # NFS grants an exclusive lock only on a file that is open for writing.
        return os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o666)
    except PermissionError:
        if not path.exists():
            raise
        return os.open(path, os.O_RDONLY)  # another user's, or write-protected


def _acquire(descriptor: int, path: Path, shared: bool) -> bool:
    if sys.platform == "win32":
        return False
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        message = "still waiting for another process to finish with the checkpoints in %r"
        notice = threading.Timer(_PATIENCE, _log.warning, (message, str(path.parent)))
        notice.daemon = True
        notice.start()
        try:
            fcntl.flock(descriptor, kind)
        finally:
            notice.cancel()
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        warnings.warn(
            f"the checkpoints' file system has no locks ({error.strerror}), so only one job at a "
            "time may use their directory, and the files of a killed save stay",
            stacklevel=1,
        )
        return False
    return True
