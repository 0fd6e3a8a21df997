"""The bases of every update rule. docs/rules.md shows how to write one."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import mindspore as ms
from mindspore import Tensor

from .. import checks

Shape = tuple[int, ...]
Tensors = tuple[Tensor, ...]
Method = TypeVar("Method")
_OF_PYTHON = frozenset(("asnumpy", "numpy", "item", "tolist", "random", "default_rng"))


def takes_scale_in_rate(apply: Method) -> Method:
    """Marks an `apply` for which scaling `lr` is the same as scaling `x`, and so spares a pass."""
    vars(apply)["takes_scale_in_rate"] = True
    return apply


@ms.jit_class
class Rule:
    """A pure function of one weight, its gradient and its state.

    An optimizer works on a copy of its rule. A group's `betas`, `momentum` and `eps` replace the
    attributes of those names, and a schedule that cycles the momentum makes it a scalar Tensor.

    Attributes:
        slots: The names of the state. A parameter's is saved as `SLOT.NAME`, and starts at zero.
        elementwise: Whether an entry's update depends on that entry alone. Set it to False if
            `update` takes a norm or a mean, and the rule is refused for a sharded weight.
        stackable: Whether small parameters of one shape may be given to `update`, or `direction`
            and `apply`, as one tensor, which is much faster. A subclass does not inherit it.
        backend: The optimizer's back end, "native" or "graph".
    """

    slots: tuple[str, ...] = ()
    elementwise = True
    stackable = False
    backend = "graph"

    @property
    def name(self) -> str:
        """What summaries, checkpoints and configs call it: its class, without "Rule"."""
        return _name(type(self))

    def state_shapes(self, shape: Shape) -> Sequence[Shape]:
        """The shape of each slot, for a parameter of `shape`."""
        return (shape,) * len(self.slots)

    def update(
        self, p: Tensor, g: Tensor, state: Tensors, lr: Tensor, wd: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensors]:
        """Graph code on float32: the new weight and the new state. `step` counts from 1."""
        raise NotImplementedError


class MatrixRule(Rule):
    """A rule that needs whole matrices. It has stages in place of `update`.

        direction → gather → split → transform → scale → merge → scatter → apply

    `direction` and `apply` are elementwise, and see a rank's shard. The engine does what lies
    between them and `transform`.

    Attributes:
        row_slot: The name of one more state, with a number for each row of each matrix. With it,
            `normalize_rows` follows the scaling.
    """

    row_slot: str | None = None

    def direction(self, g: Tensor, state: Tensors, step: Tensor) -> tuple[Tensor, Tensors]:
        """Graph code: what is transformed, and the new state."""
        return g, state

    def transform(self, x: Tensor) -> Tensor:
        """Graph code: the update of each matrix of a batch (count, rows, columns)."""
        raise NotImplementedError

    def scale(self, rows: int, columns: int) -> float:
        """The factor for a matrix with `rows` outputs and `columns` inputs."""
        return 1.0

    def normalize_rows(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Graph code: the batch and its `row_slot`, of shape (count, rows, 1), made anew."""
        return x, state

    @takes_scale_in_rate
    def apply(self, p: Tensor, x: Tensor, lr: Tensor, decay: Tensor) -> Tensor:
        """Graph code: the new weight, from the scaled update. `decay` is lr × weight decay."""
        return p * (1 - decay) - lr * x

    def remark(self, matrices: Sequence[tuple[int, int]]) -> str:
        """What `summary()` adds about how a parameter's matrices, of these shapes, are run."""
        return ""

    def piece_scales(self, matrices: Sequence[tuple[int, int]]) -> Sequence[float]:
        """The factor for each piece of one parameter."""
        return [self.scale(*matrix) for matrix in matrices]

    @property
    def transform_dtype(self) -> Any:
        """The type that `transform` takes and returns, and so the one that ranks exchange."""
        return ms.float32


def rule_named(name: str) -> type[Rule]:
    """The imported subclass of `Rule` with this name, in any letter case, with "Rule" or not."""
    known = {_name(kind): kind for kind in _subclasses(Rule) if _is_complete(kind)}
    by_lower = {key.lower(): key for key in known}
    wanted = name.strip().lower().removesuffix("rule") if isinstance(name, str) else None
    return known[checks.choice("rule", by_lower.get(wanted or "", name), sorted(known))]


def check_rule(rule: Any, parameter: str) -> None:
    """Refuse what could not update `parameter`, or would do so as something else."""
    if not isinstance(rule, Rule):
        raise TypeError(f"{parameter}: a rule must be an instance of Rule, but got {rule!r}")
    kind, label = type(rule), f"{parameter}: the rule {rule.name}"
    if isinstance(rule, MatrixRule) and kind.update is not Rule.update:
        raise TypeError(
            f"{label} is a MatrixRule, whose update would never run; override direction, "
            "transform or apply"
        )
    if not _is_complete(kind):
        raise TypeError(
            f"{label} has no {'transform' if isinstance(rule, MatrixRule) else 'update'}"
        )
    slots = rule.slots
    if not isinstance(slots, tuple | list) or not all(isinstance(s, str) and s for s in slots):
        raise TypeError(f"{label} must have a tuple of names as its slots, but has {slots!r}")


def needs_python(rule: Rule | None) -> bool:
    """Whether a user's own methods read values or draw in Python, which a graph would do once."""
    own = (kind for kind in type(rule).__mro__ if not kind.__module__.startswith("ms_optim."))
    codes = (getattr(item, "__code__", None) for kind in own for item in vars(kind).values())
    return any(_OF_PYTHON.intersection(code.co_names) for code in filter(None, codes))


def _is_complete(kind: type[Rule]) -> bool:
    if issubclass(kind, MatrixRule):
        return kind.transform is not MatrixRule.transform
    return kind.update is not Rule.update


def _name(kind: type) -> str:
    return kind.__name__.removesuffix("Rule") or kind.__name__


def _subclasses(base: type[Rule]) -> Iterator[type[Rule]]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)
