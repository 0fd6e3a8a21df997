"""Runs that crash after an epoch's last batch or before it, for another number of ranks."""

import numpy as np
import pytest
from mindspore.communication import init

from ms_optim import CheckpointHook
from ms_optim.parallel import rank
from tests.trainer.test_resume import Counting, Crash, Seen, echoing, numbers

DATA = {"sequence": numbers(12), "stream": lambda: iter(numbers(12))}


class ByRank(Counting):
    def state_dict(self):
        return np.array([self.count, rank()])


if __name__ == "__main__":
    init()
    for name, data in DATA.items():
        for place, crash in ("end", 2), ("middle", 1):
            hooks = Seen(crash), ByRank(), CheckpointHook(by_epoch=False)
            with pytest.raises(Crash):
                echoing(f"{name}_{place}", data, *hooks).fit()
