"""Every tensor that the next step depends on, and how each is put back."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from ..model.routing import MAX_LOGITS
from ..parallel import ShardLayout
from ..parallel.agreement import together
from ..tensors import overwrite, widen
from .checkpoint import Item, Saved
from .rate import constant_rates

_RANDOM = "step/random_state"
_RATES = "rate/"


class StepState:
    """Lists a `TrainStep`'s tensors by key, and loads them from a checkpoint.

    Args:
        progress: The step's Parameters that report on the run so far.
        position: The position of its schedule.
        scaler: The Parameters of its dynamic loss scale, if it has one.
        kept: The running statistics from before the pending micro-batches, by name.
    """

    def __init__(
        self,
        network: nn.Cell,
        optimizer: nn.Optimizer,
        layouts: Sequence[ShardLayout],
        *,
        progress: Sequence[Parameter],
        position: Parameter,
        scaler: Sequence[Parameter],
        kept: Mapping[str, Parameter],
    ) -> None:
        self._optimizer, self._layouts, self._kept = optimizer, layouts, kept
        self._ours = hasattr(optimizer, "state_slots")
        self.optimizer_kind = next(
            kind.__name__ if self._ours else f"nn.{kind.__name__}"
            for kind in type(optimizer).__mro__
            if not self._ours or kind.__module__.startswith("ms_optim.optimizers")
        )
        self._model = _model_items(network, optimizer, layouts)
        self._progress = {f"step/{param.name}": Item(param) for param in progress}
        self._scaler = {f"step/{param.name}": Item(param) for param in scaler}
        self._rates = {_RATES + rate.name: Item(rate) for rate in constant_rates(optimizer)}
        state = {item.tensor.name: item for item in self._optimizer_items()}
        self._state = {f"optimizer/{name}": item for name, item in state.items()}
        self._state[f"step/{position.name}"] = Item(position)
        self._fresh: dict[str, Any] = {
            key: 0 if self._ours and key.startswith("optimizer/") else _start(item)
            for key, item in {**self._state, **self._scaler}.items()
        }
        if self._ours:
            self._fresh[f"optimizer/{optimizer.global_step.name}"] = optimizer.first_step

    def items(self, sums: Sequence[Tensor]) -> dict[str, Item]:
        """Everything, given the gradients that have accumulated, if any."""
        random = {_RANDOM: Item(ms.get_rng_state(), own=True)}
        fixed = {**self._model, **self._state, **self._rates, **self._progress, **self._scaler}
        return {**fixed, **random, **self._pending(sums)}

    def load(self, saved: Saved, sums: Sequence[Parameter], with_optimizer: bool) -> None:
        """Check everything on all ranks, and only then change anything."""
        items = {**self._model, **self._progress}
        if with_optimizer:
            # These may come and go with the settings, without making it another optimizer.
            optional = {**self._rates, **self._scaler, _RANDOM: Item(ms.get_rng_state(), own=True)}
            optional = {key: item for key, item in optional.items() if _fits(saved, key, item)}
            items |= {**self._state, **optional, **self._pending(sums)}
        together(lambda: self._check(saved, items, with_optimizer))

        for key, item in items.items():
            values = saved.read(key, item, _combination(key))
            if key == _RANDOM:
                ms.set_rng_state(Tensor(values))
            else:
                _set(item.tensor, values)
        for key, item in {**self._state, **self._scaler}.items():
            if key not in items:
                _set(item.tensor, np.broadcast_to(self._fresh[key], item.tensor.shape))
        if self._ours:
            for weight, master in zip(self._optimizer.parameters, self._optimizer.masters):
                if master is not weight and not with_optimizer:
                    overwrite(master, widen(weight))
            self._optimizer.state_was_replaced()

    def _check(self, saved: Saved, items: dict[str, Item], with_optimizer: bool) -> None:
        advice = "load_optimizer_states=False loads the weights alone"
        if with_optimizer and saved.facts["optimizer"] != self.optimizer_kind:
            raise ValueError(
                f"{saved} is for another optimizer, {saved.facts['optimizer']}, not "
                f"{self.optimizer_kind}; {advice}"
            )
        for key in items:
            if key.startswith("optimizer/neuron_v.") and key not in saved.tensors:
                raise ValueError(
                    f"{saved} lacks NorMuon's state ({key.partition('/')[2]}): it was saved "
                    f"without neuron_beta; {advice}"
                )
        known = {**self._model, **self._state}
        for key in saved.tensors:
            section, _, name = key.partition("/")
            if key not in known and (
                section == "model" or (section == "optimizer" and with_optimizer)
            ):
                raise ValueError(f"{saved} is for another {section}: this one has no {name}")
        saved.verify(items)

    def _optimizer_items(self) -> list[Item]:
        optimizer = self._optimizer
        if self._ours:
            slots = [Item(slot.parameter, slot.layout) for slot in optimizer.state_slots()]
            return [*slots, Item(optimizer.global_step)]
        others = {id(item.tensor) for item in (*self._model.values(), *self._rates.values())}
        if isinstance(optimizer.learning_rate, nn.Cell):  # a list of rates is no state
            others |= {id(param) for param in optimizer.learning_rate.get_parameters()}
        return [Item(param) for param in optimizer.get_parameters() if id(param) not in others]

    def _pending(self, sums: Sequence[Tensor]) -> dict[str, Item]:
        if not sums:
            return {}
        parts = zip(self._optimizer.parameters, sums, self._layouts)
        return {
            **{f"sum/{p.name}": Item(widen(total), layout, True) for p, total, layout in parts},
            **{
                f"kept/{name}": replace(self._model[f"model/{name}"], tensor=param)
                for name, param in self._kept.items()
            },
        }


def _model_items(
    network: nn.Cell, optimizer: nn.Optimizer, layouts: Sequence[ShardLayout]
) -> dict[str, Item]:
    trained = {id(param): layout for param, layout in zip(optimizer.parameters, layouts)}
    declared = getattr(getattr(optimizer, "model", None), "layouts", {})
    items: dict[str, Item] = {}
    for param in {id(p): p for p in (*network.get_parameters(), *optimizer.parameters)}.values():
        if (key := f"model/{param.name}") in items:
            raise ValueError(f"two parameters are named {param.name}; give each its own name")
        layout = trained.get(id(param), declared.get(param.name))
        items[key] = Item(param, layout, own=id(param) not in trained)
    for _, cell in network.cells_and_names():
        for name, buffer in cell._buffers.items():
            if buffer is not None:
                items[f"model/buffer.{len(items)}.{name}"] = Item(buffer, own=True)
    return items


def _combination(key: str) -> str:
    """How the copies of several ranks become one, at another world size."""
    return "mean" if key.startswith("sum/") else "max" if MAX_LOGITS in key else "first"


def _fits(saved: Saved, key: str, item: Item) -> bool:
    return bool(saved.tensors.get(key, {}).get("shape") == item.whole_shape)


def _start(item: Item) -> Any:
    """A tensor's present values, as one number if they are all the same."""
    values = item.values()
    return values.flat[0] if values.size and (values == values.flat[0]).all() else values.copy()


def _set(target: Tensor, values: np.ndarray) -> None:
    kind = np.float32 if target.dtype == ms.bfloat16 else str(target.dtype).lower()
    tensor = Tensor(np.array(values, kind, order="C"))
    if target.dtype == ms.bfloat16:
        tensor = tensor.astype(ms.bfloat16)
    overwrite(target, tensor)
