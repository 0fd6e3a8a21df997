"""Read each parameter's layout from a model object, and check it on every rank."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
from mindspore import Parameter
from mindspore.communication import GlobalComm

from .. import checks
from . import groups
from .agreement import Facts, agree
from .layout import ShardLayout

_INIT = "start the job with msrun and call mindspore.communication.init() first"


def plan_layouts(
    params: Sequence[Parameter], model: Any, is_muon: Sequence[bool]
) -> tuple[ShardLayout, ...]:
    """Return the layout of each parameter on this rank, and create the groups that they need.

    Without a model every parameter is whole. With one, all ranks must call this together, and a
    layout that is impossible, or differs between ranks, raises on all of them.
    """
    if model is None:
        return tuple(ShardLayout.whole(param.shape) for param in params)
    layouts: list[ShardLayout] = []

    def tensor_parallel() -> Facts:
        tp = _tp_size(model)
        dims = _one_each("get_tp_dims", model.get_tp_dims(params), params)
        facts: Facts = {"tensor_model_parallel_size": tp}
        for param, dim, muon in zip(params, dims, is_muon):
            layout = _cut_for_tp(param, model, tp, dim, muon)
            layouts.append(layout)
            facts[param.name] = {
                "shape": layout.local_shape,
                "TP dimension": layout.tp_dim if layout.sharded else -1,
                "Muon": bool(muon),
            }
        return facts

    def optimizer_parallel() -> Facts:
        sizes, _ = model.get_op_groups_info(params, _op_size_of_context())
        dp = model.get_gpt_transformer_config().data_parallel_size
        for index, size in enumerate(_one_each("get_op_groups_info", sizes, params)):
            if is_muon[index] or not groups.shapes_are_global():
                layouts[index] = _cut_for_op(params[index].name, layouts[index], size, dp)
        return {param.name: {"OP size": layout.op} for param, layout in zip(params, layouts)}

    # Two rounds, because a model creates groups in the second and would wait there for a rank that
    # has already failed.
    agree(tensor_parallel)
    agree(optimizer_parallel)
    for layout in layouts:
        for ranks in (layout.group, layout.replicas):
            if layout.sharded and len(ranks) > 1:
                groups.group_name(ranks)
    return tuple(layouts)


def _tp_size(model: Any) -> int:
    config = model.get_gpt_transformer_config()
    tp = checks.integer("tensor_model_parallel_size", config.tensor_model_parallel_size)
    if tp > 1 and not GlobalComm.INITED:
        raise ValueError(f"tensor_model_parallel_size {tp} needs several processes; {_INIT}")
    size = len(groups.stage_ranks())
    if size % tp:
        raise ValueError(f"tensor_model_parallel_size {tp} does not divide the world size {size}")
    return tp


def _op_size_of_context() -> int:
    if not ms.get_auto_parallel_context("enable_parallel_optimizer"):
        return 1
    size = ms.get_auto_parallel_context("optimizer_weight_shard_size")
    if size < 1 and groups.shapes_are_global():
        raise ValueError(
            f"optimizer_weight_shard_size is {size}, but with enable_parallel_optimizer Muon must "
            "know the size; set it to at most the data-parallel size"
        )
    return max(size, 1)


def _one_each(method: str, values: Sequence[int], params: Sequence[Parameter]) -> Sequence[int]:
    if len(values) != len(params):
        raise ValueError(f"{method} gave {len(values)} values for {len(params)} parameters")
    return values


def _cut_for_tp(param: Parameter, model: Any, tp: int, dim: int, muon: bool) -> ShardLayout:
    layout = ShardLayout.whole(param.shape)
    dim = checks.integer(f"{param.name}: the TP dimension", dim, minimum=-1)
    if not muon and (groups.shapes_are_global() or _from_mindformers(model) or not param.shape):
        # MindFormers answers 0 even for a replicated norm. And where MindSpore does the sharding,
        # an elementwise update need not know of it.
        return layout
    if dim < 1 and _holds_experts(model, param.name):
        layout = replace(layout, whole_matrices=True)
        if groups.shapes_are_global() and _from_mindformers(model):
            tp = model.get_gpt_transformer_config().expert_model_parallel_size
    if tp == 1 or dim == -1:
        return layout
    if dim >= len(param.shape):
        raise ValueError(f"{param.name}: shape {param.shape} has no TP dimension {dim}")
    return replace(layout, local_shape=_shard_shape(param.name, layout, dim, tp), tp=tp, tp_dim=dim)


def _cut_for_op(name: str, layout: ShardLayout, op: int, dp: int) -> ShardLayout:
    op = checks.integer(f"{name}: the OP size", op)
    if op == 1:
        return layout
    if op > dp:
        hint = "" if GlobalComm.INITED else f"; {_INIT}"
        raise ValueError(f"{name}: OP size {op} is above the data-parallel size {dp}{hint}")
    if not GlobalComm.INITED:
        raise ValueError(f"{name}: OP size {op} needs several processes; {_INIT}")
    if len(layout.ranks) % (layout.tp * op):
        raise ValueError(
            f"{name}: TP size {layout.tp} times OP size {op} does not divide the world size "
            f"{len(layout.ranks)}"
        )
    if not layout.local_shape:
        raise ValueError(f"{name}: a scalar cannot have OP size {op}")
    return replace(layout, local_shape=_shard_shape(name, layout, 0, op), op=op)


def _shard_shape(name: str, layout: ShardLayout, dim: int, parts: int) -> tuple[int, ...]:
    shape = list(layout.local_shape)
    if groups.shapes_are_global():
        if shape[dim] % parts:
            raise ValueError(f"{name}: dimension {dim} of {shape} cannot be cut in {parts}")
        shape[dim] //= parts
    return tuple(shape)


def _holds_experts(model: Any, name: str) -> bool:
    # The protocol has no method for this: MindFormers goes by the name.
    if hasattr(model, "holds_experts"):
        return bool(model.holds_experts(name))
    return "mlp.experts.weight" in name


def _from_mindformers(model: Any) -> bool:
    return any(base.__module__.startswith("mindformers.") for base in type(model).__mro__)
