"""The optimizer that carries any rule out. It plans when it is built, and then only follows."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import mindspore as ms
from mindspore import Parameter, ParameterTuple, Tensor, nn, ops

from .. import aclnn, checks
from .._mindspore.graphs import Graph, in_pynative
from ..integrations.mindformers.model import adapt
from ..model.protocol import MuonModel, check_model
from ..model.routing import MAX_LOGITS, Route, route_network
from ..native.kernel import choose_backend
from ..offload import Offload
from ..parallel import ShardLayout, on_cpu, world_size
from ..parallel.agreement import compare
from ..tensors import overwrite
from ..tuples import each
from . import arguments, hyperparameters, planner
from .groups import GroupedOptimizer
from .plan import Choice, Entry
from .replicas import plan_broadcasts
from .rule import Rule, check_rule, needs_python
from .state import State, StateSlot, Storage, choose_dtype
from .state_dict import load_state_dict
from .subset import scaled
from .summary import summarize
from .update import Update

_check_in_graph = ops.constexpr(arguments.gradients, reuse_result=False, check=False)


class Optimizer(GroupedOptimizer):
    """Updates parameters by a `Rule`.

    Args:
        params: A network, its Parameters, or groups of them. A group has the key `params`, and any
            of `lr`, `lr_scale`, `weight_decay`, `betas`, `momentum`, `eps`, `rule` and `name`.
        learning_rate: A number, a list with one rate per step, or a `LearningRateSchedule`.
        model: A `MuonModel`, which says how parameters are sharded and split.
        backend: "auto", "native" or "graph".
        offload: An `Offload`, to keep the moments in a file, or on an accelerator in host memory.
        state_dtype: "float32"; "bfloat16"; "auto" for bfloat16 beside bfloat16 parameters, and
            else float32; or "parameter" for each parameter's own type.
        shard_state: Data-parallel replicas divide the parameters' state and work among them.
        bucket_size: The most elements that a rank exchanges or batches at once, unless one
            parameter has more.
        master_weights: Whether half-precision parameters are updated through float32 copies.
        decay_norms_and_biases: False spares them from weight decay. Without a network, they are
            the parameters with fewer than two dimensions.
        loss_scale: What the gradients are divided by, as in `nn.Optimizer`. It is for a
            `FixedLossScaleManager` that drops no updates; a `TrainStep` unscales by itself.

    Attributes:
        backend: "native" or "graph". On "native", a rule without a kernel runs in the graph.
        compiles: Whether the update is compiled in PyNative too.
        entries: The plan, one record per parameter.
        layouts: Each parameter's `ShardLayout`.
        masters: Each half-precision parameter's float32 copy, and each other parameter itself.
    """

    _group_keys: tuple[str, ...] = ("rule", *hyperparameters.KEYS)
    _prefixes: Mapping[str, str] = MappingProxyType({})  # other names for some slots

    def __init__(
        self,
        params: Any,
        rule: Rule,
        learning_rate: Any = 1e-3,
        weight_decay: Any = 0.0,
        *,
        model: MuonModel | None = None,
        backend: str = "auto",
        offload: Offload | None = None,
        state_dtype: Any = "float32",
        shard_state: bool = False,
        bucket_size: int = 1 << 23,
        master_weights: bool = True,
        decay_norms_and_biases: bool = True,
        loss_scale: float = 1.0,
    ) -> None:
        self.__dict__["_first_tuple"] = None  # only so that the property is listed, and first
        routes = route_network(params) if isinstance(params, nn.Cell) else {}
        listed = params.trainable_params() if isinstance(params, nn.Cell) else params
        super().__init__(listed, learning_rate, weight_decay, self._group_keys)
        # Set afterwards, because nn.Optimizer would multiply each weight decay by it.
        self.loss_scale = checks.number("loss_scale", loss_scale, positive=True)
        self.need_scale = self.loss_scale != 1
        self.reciprocal_scale = Tensor(1 / self.loss_scale, ms.float32)
        check_rule(rule, self.parameters[0].name)
        described = adapt(model)
        if model is not None:
            check_model(described)
        # Not as child Cells, whose parameters would count as state.
        self.__dict__.update(model=model, _described=described, rule=rule)
        self.backend = choose_backend(backend)
        self.offload = _checked_offload(offload, self.backend)
        self.shard_state = checks.flag("shard_state", shard_state)
        self.bucket_size = checks.integer("bucket_size", bucket_size)
        masters = checks.flag("master_weights", master_weights)
        narrow = [param.name for param in self.parameters if param.dtype == ms.bfloat16]
        if narrow and shard_state and not masters and on_cpu():
            raise ValueError(f"{narrow[0]}: on a CPU, shard_state needs its master_weights")
        storage = Storage(choose_dtype(state_dtype), masters, offload, self._prefixes)
        self._names = tuple(param.name for param in self.parameters)
        self._shapes = tuple(tuple(param.shape) for param in self.parameters)
        self._initialised = False

        lr_scales = self._plan(
            routes, checks.flag("decay_norms_and_biases", decay_norms_and_biases)
        )
        self.compiles = not any(needs_python(entry.rule) for entry in self.entries)
        self._state = State(self.parameters, self.entries, self._default_rules(), storage)
        self.masters = self._state.masters
        placeholders = [param for slot in self._state.by_slot.values() for param in slot]
        kept = [*placeholders, *(slot.parameter for slot in self._state.slots)]
        self.state_parameters = ParameterTuple({id(param): param for param in kept}.values())
        self.clip: Any = None
        self.zero = Tensor(0.0, ms.float32)
        self.broadcasts = plan_broadcasts(self.entries, self._state, self.bucket_size)
        self._make_settings(lr_scales)
        self._settings_changed()

    @property
    def _first_tuple(self) -> ParameterTuple:
        return tuple.__new__(_NotForSlicing)  # its constructor, or a Cell, would make a plain one

    def _default_rules(self) -> tuple[Rule, ...]:
        return (self.rule,)

    def _choose(self, param: Parameter, route: Route | None, group: Mapping[str, Any]) -> Choice:
        """The rule of a parameter whose group names none."""
        return Choice(self.rule)

    def _plan(self, routes: Mapping[int, Route], decays_all: bool) -> list[float]:
        """Set `entries` and `layouts`, and return the factor for each parameter's rate."""
        choices = []
        for param, group in zip(self.parameters, self.rule_options):
            if MAX_LOGITS in param.name:
                choices.append(Choice(None, "a statistic"))
            elif "rule" in group:
                check_rule(group["rule"], param.name)
                choices.append(Choice(group["rule"], "its group's rule"))
            else:
                choices.append(self._choose(param, routes.get(id(param)), group))
        chosen = [choice.rule for choice in choices]
        rules = hyperparameters.for_groups(chosen, self.rule_options, self._names, self.backend)
        entries = []
        for index, (param, choice, rule) in enumerate(zip(self.parameters, choices, rules)):
            route, layout = routes.get(id(param)), ShardLayout.whole(param.shape)
            decays = decays_all or not (route.norm_or_bias if route else len(param.shape) < 2)
            facts = index, param.name, param.dtype, rule, choice.reason, layout
            entries.append(Entry(*facts, route=route, decays=decays, cycles=choice.cycles))
        self.entries = planner.complete(entries, self.parameters, self._described, self.shard_state)
        self.layouts = tuple(entry.layout for entry in self.entries)
        return [choice.lr_scale for choice in choices]

    def _settings_changed(self) -> None:
        self.update = Update(self.entries, self._state, self.settings, self.bucket_size)
        self.__dict__["_eager"] = None
        self.ranks_differ = world_size() > 1 and bool(self.owners)  # in the programs that they run

    def construct(self, *gradients: Any) -> Tensor:
        """Update the parameters, from their gradients as one tuple or as separate arguments."""
        grads = _unpack(gradients)
        _check_in_graph(self._names, self._shapes, each(_describe, grads))
        return self.scaled_step(grads, None)

    def scaled_step(self, grads: tuple[Tensor, ...], factor: Tensor | None) -> Tensor:
        """Graph code: update from `factor` times the gradients, without a copy of them all."""
        if self.ranks_differ:
            # The compiler would drop the reduction of a gradient that this rank does not use, and
            # start the others in the order of their use. So all of them come first, in one order.
            reduced = aclnn.assign(self.global_step, ops.depend(self.global_step + 0, grads))
            return ops.depend(ops.depend(self.zero, reduced), self.run(grads, factor))
        return self.run(grads, factor)

    def run(self, grads: tuple[Tensor, ...], factor: Tensor | None = None) -> Tensor:
        return self.run_with(grads, self.settings(), factor)

    def run_with(self, grads: Any, values: tuple[Tensor, ...], factor: Tensor | None) -> Tensor:
        if self.need_scale:
            factor = self.reciprocal_scale if factor is None else factor * self.reciprocal_scale
        done = self.update(grads, values, factor)
        if self.clip is not None:
            done = ops.depend(done, self.clip())
        for broadcast in self.broadcasts:
            done = broadcast(done)
        return done

    def scale_grad(self, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Graph code: the gradients over `loss_scale`, in float32, where small ones survive."""
        if not self.need_scale:
            return gradients
        return each(ops.partial(scaled, self.reciprocal_scale), gradients)

    def __call__(self, *args: Any, gradients: Any = None) -> Tensor:
        grads = _unpack(args if gradients is None else (gradients,))
        arguments.gradients(self._names, self._shapes, [_describe(grad) for grad in grads])
        self._warn_of_frozen_weights()
        if not self._initialised:
            self.init_parameters_data()
            self._initialised = True
        if type(self).construct is not Optimizer.construct:
            done = super().__call__(grads)
        elif self.update.is_one_kernel and self.clip is None and not self.broadcasts:
            done = self.update.native.directly(self.scale_grad(grads), self.settings.directly())
        elif in_pynative() and self.compiles:
            self.__dict__["_eager"] = self._eager or _FromPyNative(self)
            done = self._eager(*grads, *self.settings())
        else:
            done = super().__call__(*grads)  # one long tuple would cost more than linear time
        self.check_offload()
        return done

    @property
    def rule_names(self) -> dict[str, str]:
        """The name of each updated parameter's rule, by the parameter's name."""
        return {entry.name: entry.rule_name for entry in self.entries if entry.rule is not None}

    @property
    def owners(self) -> dict[str, int]:
        """Where ranks share the work, the one that does each parameter's, by its name."""
        kept = {entry.name: entry.keepers[0] for entry in self.entries if entry.keepers}
        return {**kept, **self.update.owners}

    def state_of(self, slot: str) -> ParameterTuple:
        """One slot of the optimizer's own rules, with placeholders where it is not used."""
        return self._state.by_slot[checks.choice("slot", slot, self._state.by_slot)]

    def state_slots(self) -> Sequence[StateSlot]:
        """The moments, masters and row state that this rank keeps."""
        return tuple(self._state.slots)

    def state_names(self) -> Sequence[str]:
        """The names of the state of all ranks. With `shard_state`, each keeps only some."""
        return self._state.names

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """Load what `state_dict` gave, in place. If it does not fit, nothing changes."""
        result = load_state_dict(self, state_dict, strict)
        self.state_was_replaced()
        return result

    def check_ranks_agree(self) -> None:
        """Raise on every rank if they would exchange different things. All must call this."""
        facts: dict[str, Any] = {"shard_state": self.shard_state}
        if self.owners:
            facts["bucket_size"] = self.bucket_size
            for entry in self.entries:
                layout = entry.layout
                facts[entry.name] = {
                    "rule": entry.rule_name,
                    "shard": [layout.local_shape, layout.tp, layout.tp_dim, layout.op],
                    "kept by": list(entry.keepers or ()),
                }
        compare(lambda: facts)

    def check_offload(self) -> None:
        """Raise OSError if reading or writing the offloaded state has failed."""
        if self._state.file is not None:
            self.update.native.check_file()

    def state_was_replaced(self) -> None:
        """Say that all state has been loaded anew, so that steps may go on after a file failed."""
        if self._state.file is not None:
            overwrite(self.update.native.status, Tensor([0], ms.int32))

    def summary(self) -> str:
        """A table of what each parameter gets, what runs it, and why."""
        return summarize(self.entries, self.settings, self.update.runs_on, self.owners)


class _NotForSlicing(ParameterTuple):
    """mindone's ZeRO cuts up every ParameterTuple of an optimizer, and comes to this one first.

    The plan is for whole weights, and several of the real tuples hold the same Parameters.
    """

    def __getitem__(self, index: Any) -> Any:
        raise ValueError(
            "an optimizer of ms_optim cannot be sliced from outside, as by mindone's ZeRO; use "
            "zero_stage=0, and build the optimizer with shard_state=True to divide its state"
        )


class _FromPyNative(Graph):
    """The update alone. The settings follow the gradients, since a schedule may be plain Python."""

    in_any_mode = True

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer, self.count = optimizer, len(optimizer.parameters)

    def construct(self, *inputs: Tensor) -> Tensor:
        return self.optimizer.run_with(inputs[: self.count], inputs[self.count :], None)


def _checked_offload(offload: Any, backend: str) -> Offload | None:
    if offload is not None and not isinstance(offload, Offload):
        raise TypeError(f"offload must be an Offload, such as Offload('all'), not {offload!r}")
    device = ms.get_context("device_target")
    if offload is not None and device != "Ascend" and backend != "native":
        raise ValueError(
            "offload (or swap) needs the native back end on CPU, or an Ascend, but this optimizer "
            f"runs on the graph back end on {device}"
        )
    return offload


def _unpack(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(gradients) == 1 and isinstance(gradients[0], (tuple, list)):
        return tuple(gradients[0])
    return gradients


def _describe(gradient: Any) -> Any:
    return (gradient.shape, gradient.dtype) if isinstance(gradient, (Tensor, Parameter)) else None
