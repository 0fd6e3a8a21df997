"""A `TrainStep` from a DeepSpeed config. docs/deepspeed.md lists what each key does."""

from typing import Any

from mindspore import nn

from .. import schedules
from ..offload import Offload
from ..parallel import data_parallel
from ..swap import SwapManager
from ..training import LossScale, TrainStep
from . import builders
from .reading import Section, read

_BATCH = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_HONOURED = (
    *(*_BATCH, "optimizer", "scheduler", "fp16", "gradient_clipping", "steps_per_print"),
    *("zero_optimization", "offload", "activation_swap"),
)
# These are about speed, memory or reports, and leave the updates as they are.
_IDLE = (
    *("wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger"),
    *("tensorboard", "wandb", "comet", "csv_monitor", "monitor_config", "timers", "aio"),
    *("activation_checkpointing", "prescale_gradients", "gradient_predivide_factor", "compile"),
    *("sparse_gradients", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"),
    *("checkpoint", "nebula", "dataloader_drop_last", "graph_harvesting", "hybrid_engine"),
)
# These would change the result. Each is accepted only while it is switched off.
_UNSUPPORTED = (
    *("bf16", "bfloat16", "amp", "torch_autocast", "curriculum_learning", "data_efficiency"),
    *("progressive_layer_drop", "compression_training", "quantize_training", "eigenvalue"),
    *("sparse_attention", "elasticity", "autotuning", "pipeline", "tensor_parallel"),
    *("disable_allgather", "weight_quantization"),
)
_FLOAT32_ONLY = ("communication_data_type", "data_types")
_ZERO_IDLE = (
    *("allgather_partitions", "allgather_bucket_size", "overlap_comm", "reduce_scatter"),
    *("reduce_bucket_size", "contiguous_gradients", "round_robin_gradients", "offload_param"),
    *("sub_group_size", "load_from_fp32_weights", "elastic_checkpoint", "zero_hpz_partition_size"),
    *("ignore_unused_parameters", "memory_efficient_linear", "use_multi_rank_bucket_allreduce"),
    *("stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_prefetch_bucket_size"),
    *("stage3_param_persistence_threshold", "stage3_model_persistence_threshold"),
    *("stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"),
    *("cpu_offload_params", "cpu_offload_use_pin_memory", "legacy_stage1", "mics_shard_size"),
)
_ZERO_UNSUPPORTED = ("zero_quantized_weights", "zero_quantized_gradients")
_OFFLOAD_IDLE = (
    "pin_memory",
    "buffer_count",
    "fast_init",
    "pipeline_read",
    "pipeline_write",
    "ratio",
)


def from_config(network: nn.Cell, config: Any, *, model: Any = None) -> TrainStep:
    """Build the optimizer, the schedule and the step that a DeepSpeed config describes.

    Args:
        network: Takes a micro-batch and returns the loss.
        config: A dict, or the path of a JSON file.
        model: A `MuonModel`, for Muon's splits, shards and QK-clip.
    """
    if not isinstance(network, nn.Cell):
        raise TypeError(f"network must be an nn.Cell, but got {type(network).__name__}")
    top = read(config).allow((*_HONOURED, *_UNSUPPORTED, *_FLOAT32_ONLY), _IDLE)
    _refuse_if_on(top, _UNSUPPORTED)
    _refuse_narrow_gradients(top)
    micro_batch, accumulation = _batch(top, data_parallel(model)[1])
    options = {
        "clip_norm": top.number("gradient_clipping", 1.0) or None,
        "log_every": top.integer("steps_per_print"),
        **_precision(top.section("fp16")),
    }
    swap = (
        builders.swap(top.section("activation_swap"), network) if "activation_swap" in top else None
    )
    if "optimizer" not in top:
        raise ValueError(f"the config has no optimizer; use {', '.join(builders.OPTIMIZER_KEYS)}")
    section = top.section("optimizer").allow(("type", "params"), ("legacy_fusion",))
    kind, params = section.choice("type", builders.OPTIMIZER_KEYS), section.section("params")
    schedule = None
    if "scheduler" in top:
        section = top.section("scheduler").allow(("type", "params"))
        name, rate = section.choice("type", schedules.__all__), builders.base_rate(kind, params)
        schedule = builders.schedule(name, section.section("params"), rate)
    optimizer = builders.optimizer(
        kind,
        params,
        network.trainable_params(),
        schedule=schedule,
        offload=_offload(top),
        model=model,
    )
    step = TrainStep(network, optimizer, accumulation_steps=accumulation, **options)
    step.micro_batch_size = micro_batch
    if swap is not None:
        SwapManager(step, *swap, automatic=True)
    return step


def _refuse_if_on(section: Section, keys: tuple[str, ...]) -> None:
    for key in (key for key in keys if key in section):
        if isinstance(section.values[key], dict):
            inner = section.section(key)
            switched = key in ("bf16", "bfloat16", "amp") or "enabled" in inner
            on = inner.flag("enabled") if switched else bool(inner.values)
        else:
            on = section.flag(key)
        if on:
            raise ValueError(f"{section.name(key)} is not supported, and would change the result")


def _refuse_narrow_gradients(top: Section) -> None:
    types = top.section("data_types").allow(("grad_accum_dtype",))
    for section, key in ((top, "communication_data_type"), (types, "grad_accum_dtype")):
        section.choice(key, ("fp32", "float32"), "fp32")


def _batch(top: Section, replicas: int) -> tuple[int | None, int]:
    """The micro-batch size, if it is known, and the number of micro-batches in an update."""
    total, micro, steps = (None if top.is_auto(key) else top.integer(key) for key in _BATCH)
    if steps is None and total and micro:
        steps = max(total // (micro * replicas), 1)
    elif steps is None and not top.is_auto(_BATCH[2]):
        steps = 1
    if micro is None and total and steps:
        micro = max(total // (steps * replicas), 1)
    if total is None and micro and steps:
        total = micro * steps * replicas
    for key, value in zip(_BATCH, (total, micro, steps)):
        if value is None:
            top.get(key)  # raises for an "auto"
    assert steps is not None
    if total and micro and total != micro * steps * replicas:
        raise ValueError(
            f"train_batch_size {total} is not train_micro_batch_size_per_gpu {micro} × "
            f"gradient_accumulation_steps {steps} × {replicas} data-parallel rank(s)"
        )
    return micro, steps


def _precision(fp16: Section) -> dict[str, Any]:
    dynamic = ("initial_scale_power", "loss_scale_window", "hysteresis", "min_loss_scale")
    half_masters = ("fp16_master_weights_and_grads",)
    known = ("enabled", "loss_scale", "consecutive_hysteresis", *dynamic, *half_masters)
    fp16.allow(known, ("auto_cast",))
    if not fp16.flag("enabled"):
        return {}
    _refuse_if_on(fp16, half_masters)
    if static := fp16.number("loss_scale", 0):
        return {"amp": "float16", "loss_scale": static}
    power = fp16.integer("initial_scale_power", 16, minimum=0)
    if power > 127:
        raise ValueError(f"{fp16.name('initial_scale_power')} must be at most 127, not {power}")
    window, hysteresis = fp16.integer("loss_scale_window", 1000), fp16.integer("hysteresis", 2, 0)
    minimum, consecutive = fp16.number("min_loss_scale", 1), fp16.flag("consecutive_hysteresis")
    with fp16.blamed():
        rule = LossScale(2.0**power, window, max(hysteresis, 1), minimum or 2.0**-126, consecutive)
    return {"amp": "float16", "loss_scale": rule}


def _offload(top: Section) -> Offload | None:
    if not isinstance(top.values.get("zero_optimization", {}), dict):  # the oldest form, a bool
        top.warn("zero_optimization")
        zero = Section({}, "zero_optimization")
    else:
        zero = top.section("zero_optimization")
    zero.allow(("stage", "offload_optimizer", "cpu_offload", *_ZERO_UNSUPPORTED), _ZERO_IDLE)
    _refuse_if_on(zero, _ZERO_UNSUPPORTED)
    if zero.integer("stage", 0, minimum=0):
        zero.warn("stage", "every rank keeps its whole state, which gives the same result")
    section = zero.section("offload_optimizer").allow(("device", "nvme_path"), _OFFLOAD_IDLE)
    device = section.choice("device", ("none", "cpu", "nvme"), "none")
    wanted = device != "none" or zero.flag("cpu_offload")
    if "offload" in top:
        if wanted:
            raise ValueError(f"offload and {section.path} are the same option; give one")
        return builders.offload(top.section("offload"))
    return Offload("all", section.text("nvme_path")) if wanted else None
