"""The kernels that the Ascend back end launches for a step, from its own log."""

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# MindSpore reads this as it loads. It then logs each operator's kernel, and each node's stream.
LOGGING = {"MS_SUBMODULE_LOG_v": "{DEVICE:1}"}
_NO_LAUNCH = ("Reshape", "ReshapeExt", "ExpandDims", "Squeeze", "ConditionGather")


@dataclass(frozen=True)
class Kernel:
    """One launch.

    Attributes:
        library: "aclnn"; "aclop", the slower way of operators without one; "hccl"; "host"; or "".
    """

    operator: str
    library: str


def launched_kernels(step: Callable[[], Any]) -> list[Kernel]:
    """Inside `on_ascend(..., log_kernels=True)`: call a step that has not been compiled yet.

    The result is in the order of execution, with both sides of a branch, and without views.
    """
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        stderr = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            step()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        file.seek(0)
        log = file.read()
    libraries = dict(re.findall(r"(\w+) select (\w+) kernel", log))
    if not (names := re.findall(r"Set stream id by [\w ]+ for node \S*?(\w+)-op\d+\s", log)):
        raise RuntimeError("no kernel was logged; use a new step, under log_kernels=True")
    launched = [name for name in names if name not in _NO_LAUNCH and not name.endswith("View")]
    return [Kernel(name, libraries.get(name, "")) for name in launched]
