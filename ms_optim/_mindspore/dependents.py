"""Which graphs a Cell has been compiled into. MindSpore does not notice that a Cell has changed."""

import sys
import traceback
import weakref

from mindspore import nn, ops

from .graphs import compile_anew

_ALL: "weakref.WeakValueDictionary[int, Dependents]" = weakref.WeakValueDictionary()


class Dependents:
    """The Cells that were being compiled whenever graph code called `note_dependent(key)`."""

    def __init__(self) -> None:
        self.key, self.in_function = id(self), False
        self.cells: weakref.WeakSet[nn.Cell] = weakref.WeakSet()
        _ALL[self.key] = self

    def compile_anew(self) -> bool:
        """Returns False if a function under `ms.jit` is among them, since that cannot be told."""
        for cell in self.cells:
            compile_anew(cell)
        reached, self.in_function = not self.in_function, False
        return reached


@ops.constexpr(reuse_result=False)
def note_dependent(key: int) -> bool:
    # The compiler looks at a branch in a thread of its own.
    frames = (f for top in sys._current_frames().values() for f, _ in traceback.walk_stack(top))
    compiling = [
        frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "compile"
    ]
    cells = [each for each in compiling if isinstance(each, nn.Cell)]
    if (dependents := _ALL.get(key)) is not None:  # a copy of its owner may have outlived it
        dependents.cells.update(cells)
        dependents.in_function |= bool(compiling) and not cells
    return True
