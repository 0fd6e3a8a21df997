"""Every tensor that the next step depends on, and how each is put back."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn

from ..model.routing import MAX_LOGITS
from ..parallel.agreement import together
from ..tensors import overwrite, widen
from .accumulation import Accumulator
from .adapter import Adapter
from .checkpoint import Item, Saved
from .moving_average import MovingAverage
from .update import Update

_RANDOM = "step/random_state"
_RATES = "rate/"


class StepState:
    """Lists a `TrainStep`'s tensors by key, and loads them from a checkpoint."""

    def __init__(
        self,
        network: nn.Cell,
        optimizer: Adapter,
        update: Update,
        accumulator: Accumulator,
        average: MovingAverage | None,
    ) -> None:
        self._optimizer, self._accumulator, self._update = optimizer, accumulator, update
        buffers, scaler = update.running, update.scaler
        self._kept = {live.name: kept for live, kept in zip(buffers.live, buffers.kept)}
        self._model = _model_items(network, optimizer)
        self._progress = _step_items(update.skipped, update.grad_norm)
        self._mean_loss = _step_items(update.mean_loss)
        dynamic = (scaler.scale, scaler.good_updates, scaler.overflows) if scaler.dynamic else ()
        self._scaler = _step_items(*dynamic)
        self._average: dict[str, Item] = {}
        if average is not None:
            parts = zip(optimizer.weights, average.averages, optimizer.layouts)
            self._average = {f"average/{p.name}": Item(mean, layout) for p, mean, layout in parts}
            self._average |= _step_items(average.count)
        in_model = {id(item.tensor) for item in self._model.values()}
        self._state = {
            f"optimizer/{param.name}": Item(param, layout)
            for param, layout in optimizer.state()
            if id(param) not in in_model
        } | _step_items(update.rate.position)
        self._fresh: dict[str, Any] = {
            key: 0 if not optimizer.is_stock and key.startswith("optimizer/") else _start(item)
            for key, item in {**self._state, **self._scaler}.items()
        } | dict.fromkeys(self._average, 0)
        if not optimizer.is_stock:
            self._fresh[f"optimizer/{optimizer.cell.global_step.name}"] = optimizer.first_step

    def items(self, sums: Sequence[Tensor]) -> dict[str, Item]:
        """Everything, given the gradients that have accumulated, if any."""
        random = {_RANDOM: Item(ms.get_rng_state(), own=True)}
        fixed = {**self._model, **self._state, **self._progress, **self._mean_loss, **self._scaler}
        # Before the first update the averages are zeros, which an export must not take for weights.
        average = self._average if all(item.values().any() for item in self._counter()) else {}
        totals = self._totals() if sums else {}
        return {**fixed, **average, **random, **totals, **self._pending(sums)}

    def load(self, saved: Saved, sums: Sequence[Parameter], with_optimizer: bool) -> None:
        """Check everything on all ranks, and only then change anything."""
        items = {**self._model, **self._progress}
        # These may come and go with the settings, without making it another optimizer.
        optional = dict(self._mean_loss)
        if with_optimizer:
            optional |= {**self._scaler, _RANDOM: Item(ms.get_rng_state(), own=True)}
            optional |= self._totals() if sums else {}
            items |= {**self._state, **self._pending(sums)}
            if all(_fits(saved, key, item) for key, item in self._average.items()):
                items |= self._average
        items |= {key: item for key, item in optional.items() if _fits(saved, key, item)}
        together(lambda: self._check(saved, items, with_optimizer))

        if with_optimizer:
            self._restore_rates(saved)
        for key, item in items.items():
            values = saved.read(key, item, _combination(key))
            if key == _RANDOM:
                ms.set_rng_state(Tensor(values))
            else:
                _set(item.tensor, values)
        for key, item in {**self._state, **self._scaler, **self._average}.items():
            if key not in items:
                _set(item.tensor, np.broadcast_to(self._fresh[key], item.tensor.shape))
        for key, item in self._totals().items():
            if key not in items:  # the mean loss of the update in progress is then unknown
                _set(item.tensor, np.array(np.nan))
        for weight, master in zip(self._optimizer.weights, self._optimizer.masters):
            if master is not weight and not with_optimizer:
                overwrite(master, widen(weight))
        self._optimizer.state_was_replaced()

    def _restore_rates(self, saved: Saved) -> None:
        rates, number = self._optimizer.rates, Item(Tensor(0, ms.float32))
        format1 = {
            key.removeprefix(_RATES): float(saved.read(key, number, "first"))
            for key in saved.tensors
            if key.startswith(_RATES)
        }
        rates.restore(saved.facts.get("rates"), format1)
        if (key := "step/train_step.learning_rate") in saved.tensors:
            _set(rates.table.used[rates.places[0]], saved.read(key, number, "first"))

    def _counter(self) -> list[Item]:
        return [item for key, item in self._average.items() if key.startswith("step/")]

    def _totals(self) -> dict[str, Item]:
        totals = self._accumulator.loss, self._accumulator.weight
        return {f"total/{param.name}": Item(param, own=True) for param in totals}

    def _check(self, saved: Saved, items: dict[str, Item], with_optimizer: bool) -> None:
        advice = "load_optimizer_states=False loads the weights alone"
        if with_optimizer and saved.facts["optimizer"] != self._optimizer.kind:
            raise ValueError(
                f"{saved} is for another optimizer, {saved.facts['optimizer']}, not "
                f"{self._optimizer.kind}; {advice}"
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

    def _pending(self, sums: Sequence[Tensor]) -> dict[str, Item]:
        if not sums:
            return {}
        parts = zip(self._optimizer.weights, sums, self._optimizer.layouts)
        return {
            **{f"sum/{p.name}": Item(widen(total), layout, True) for p, total, layout in parts},
            **{
                f"kept/{name}": replace(self._model[f"model/{name}"], tensor=param)
                for name, param in self._kept.items()
            },
        }


def _step_items(*params: Parameter) -> dict[str, Item]:
    return {f"step/{param.name}": Item(param) for param in params}


def _model_items(network: nn.Cell, optimizer: Adapter) -> dict[str, Item]:
    trained = {id(param): layout for param, layout in zip(optimizer.weights, optimizer.layouts)}
    declared = optimizer.declared_layouts
    items: dict[str, Item] = {}
    for param in {id(p): p for p in (*network.get_parameters(), *optimizer.weights)}.values():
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
    return "mean" if key.startswith(("sum/", "total/")) else "max" if MAX_LOGITS in key else "first"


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
