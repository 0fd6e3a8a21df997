"""Run a worker script on real processes, under msrun on loopback."""

import os
from pathlib import Path
from unittest import mock

from ms_optim.parallel.launch import run_on_loopback

ROOT = Path(__file__).resolve().parents[1]


def msrun(script, workers, directory, *args, timeout=300):
    """Run `script` with `args` on `workers` ranks, with `directory` as the working directory.

    The script calls `mindspore.communication.init()`, may import `tests.*`, and leaves its results
    in files. A failure or a timeout raises RuntimeError with the end of each rank's log.
    """
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        run_on_loopback([str(script), *map(str, args)], workers, Path(directory), timeout)
