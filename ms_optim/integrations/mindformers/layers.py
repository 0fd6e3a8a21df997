"""Which matrices and heads the weights of MindFormers' layers hold.

The order of the rows follows from each layer's class, which the model's config chose. In the
contiguous orders each TP rank splits its own part of the outputs, so the rows are [q|k|v] or
[gate|up] within each part, and not within the whole.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mindspore import Parameter

from ...model import Attention, Experts, Fused, LatentAttention
from ...model.attention import Rows

Cuts = Mapping[str, Sequence[int]]  # by name, the number of parts along each dimension


@dataclass(frozen=True)
class Heads:
    """What QK-clip needs of one attention layer.

    Attributes:
        logits: Each head's largest logit, as the forward pass records it.
        rows: By name, the weights and biases whose rows belong to heads.
        gains: The names of the parameters of a norm that all heads' queries pass through.
    """

    logits: Parameter
    rows: dict[str, Rows]
    gains: tuple[str, ...] = ()


def splits(model: Any, cuts: Cuts, per_head: bool) -> dict[str, Fused | Experts]:
    """The split of each weight that holds several matrices, by name."""
    config = model.get_gpt_transformer_config()
    found: dict[str, Fused | Experts] = {}
    for _, cell in model.cells_and_names():
        if _is(cell, "FFNGroupedGEMM"):
            found[cell.weight1.name] = Experts(config.num_moe_experts, 2, "columns")
            found[cell.weight2.name] = Experts(config.num_moe_experts, 1, "columns")
        elif _is(cell, "MLP") and cell.gated_linear_unit:
            weight = cell.linear_fc1.weight
            pairs = weight.shape[0] // 2 if _is(cell, "MLPInterleaved") else cuts[weight.name][0]
            found[weight.name] = Fused((1, 1), pairs)
        elif _is(cell, "MultiLatentAttention"):
            found |= _latent_splits(cell, config, per_head)
        elif _is(cell, "SelfAttention", "SelfAttentionContiguous"):
            heads = config.num_attention_heads, config.num_query_groups, config.num_query_groups
            fused = Fused(heads, _groups(cell, config, cuts))
            found[cell.linear_qkv.weight.name] = replace(fused, heads=heads) if per_head else fused
    return found


def attention_layers(model: Any, cuts: Cuts) -> Iterator[Heads]:
    """The attention layers that record their logits."""
    config = model.get_gpt_transformer_config()
    for _, cell in model.cells_and_names():
        logits = getattr(getattr(cell, "core_attention", None), "max_logits_val", None)
        if logits is None:
            continue
        if _is(cell, "MultiLatentAttention"):
            yield Heads(logits, _with_biases(cell, _latent_rows(cell, config)))
        elif _is(cell, "SelfAttention", "SelfAttentionContiguous"):
            norm = cell.q_layernorm
            if gains := tuple(param.name for param in norm.get_parameters()) if norm else ():
                yield Heads(logits, {}, gains)  # the norm would undo any scaling of the rows
            else:
                yield Heads(logits, _with_biases(cell, _grouped_rows(cell, config, cuts)))


def _is(cell: Any, *classes: str) -> bool:
    return any(base.__name__ in classes for base in type(cell).__mro__)


def _groups(cell: Any, config: Any, cuts: Cuts) -> int:
    contiguous = _is(cell, "SelfAttentionContiguous")
    return cuts[cell.linear_qkv.weight.name][0] if contiguous else config.num_query_groups


def _first(cell: Any, *names: str) -> Any:
    layers = (getattr(cell, name, None) for name in names)
    return next((layer.weight for layer in layers if layer is not None), None)


def _up_projections(cell: Any) -> tuple[Parameter | None, Parameter]:
    """The queries', unless it is a part of `linear_qkv`, and the keys' and values'."""
    query = _first(cell, "linear_q_proj", "linear_q_up_proj", "linear_qb")
    return query, _first(cell, "linear_kv_up_proj", "linear_kvb")


def _latent_splits(cell: Any, config: Any, per_head: bool) -> dict[str, Fused]:
    heads, plain, rotary = (
        config.num_attention_heads,
        config.qk_head_dim,
        config.qk_pos_emb_head_dim,
    )
    query, key_value = _up_projections(cell)
    count = (heads, heads) if per_head else None
    found = {key_value.name: Fused((plain, config.v_head_dim), heads, heads=count)}
    if query is not None:
        found[query.name] = Fused((plain, rotary), heads, heads=count)
    down = _first(cell, "linear_kv_down_proj", "linear_qkv")
    parts = (config.kv_lora_rank, rotary)
    if queries := down.shape[0] - sum(parts):  # `mla_qkv_concat` puts them first
        counts = (heads, 1, 1) if per_head and query is None else None
        return found | {down.name: Fused((queries, *parts), heads=counts)}
    return found | {down.name: Fused(parts)}


def _grouped_rows(cell: Any, config: Any, cuts: Cuts) -> dict[str, Rows]:
    weight = cell.linear_qkv.weight
    declared = Attention(
        weight.name,
        config.num_attention_heads,
        kv_heads=config.num_query_groups,
        qkv=weight.name,
        groups=_groups(cell, config, cuts),
    )
    return declared.rows(lambda name: (name, weight.shape[0]))


def _latent_rows(cell: Any, config: Any) -> dict[str, Rows]:
    heads, rotary = config.num_attention_heads, config.qk_pos_emb_head_dim
    query, key_value = _up_projections(cell)
    query = cell.linear_qkv.weight if query is None else query
    sizes = {query.name: heads * (config.qk_head_dim + rotary), key_value.name: key_value.shape[0]}
    declared = LatentAttention(
        query.name, heads, query=query.name, key_value=key_value.name, rotary=rotary
    )
    rows = declared.rows(lambda name: (name, sizes[name]))
    # In `linear_qkv` other rows follow the queries. A power of 0 leaves them as they are.
    rest, own = (0, query.shape[0] - sizes[query.name]), rows[query.name]
    return rows | {query.name: Rows(np.pad(own.heads, rest), np.pad(own.powers, rest))}


def _with_biases(cell: Any, rows: dict[str, Rows]) -> dict[str, Rows]:
    names = {param.name for param in cell.get_parameters()}
    biases = {name.removesuffix("weight") + "bias": own for name, own in rows.items()}
    return rows | {name: own for name, own in biases.items() if name in names}
