"""One optimizer step of ours and of each peer, on the same gradients."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char, c_float, c_int64, c_void_p
from functools import partial
from typing import Any

import numpy as np
import torch
from mindspore import Parameter, ParameterTuple, Tensor, nn

from ms_optim import native
from ms_optim.accuracy import oracle
from ms_optim.benchmarks.peers import PEERS, RATE, update_scale
from ms_optim.benchmarks.timing import alternate, seconds
from ms_optim.benchmarks.workloads import Shape
from ms_optim.native import machine
from ms_optim.optimizers import AdamW, Muon

Call = Callable[[], Any]
OURS: dict[str, Callable[[Any], nn.Optimizer]] = {
    "float32": lambda params: Muon(params, backend="native"),
    "int16": lambda params: Muon(params, backend="native", precision="int16"),
    "bfloat16": lambda params: Muon(params, backend="native", precision="bfloat16"),
    "rational": lambda params: Muon(params, backend="native", method="rational"),
    "rational int16": lambda params: Muon(
        params, backend="native", method="rational", precision="int16"
    ),
    "cubic5": lambda params: Muon(params, backend="native", ns_coefficients="cubic5"),
    "normuon": lambda params: Muon(params, backend="native", neuron_beta=0.95),
    "cautious": lambda params: Muon(params, backend="native", cautious_decay=True),
    "graph": lambda params: Muon(params, backend="graph"),
    "adamw": lambda params: AdamW(params, weight_decay=0.1, backend="native"),
    "adamw direct": lambda params: AdamW(params, weight_decay=0.1, backend="native"),
    "mindspore adamw": lambda params: nn.AdamWeightDecay(params, weight_decay=0.1),
}


class _Compiled(nn.Cell):
    """The step as training runs it: in a compiled graph, whose gradients are not arguments."""

    def __init__(self, optimizer: nn.Optimizer, grads: Sequence[np.ndarray]) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer
        self.grads = ParameterTuple(
            Parameter(grad, f"g{index}", requires_grad=False) for index, grad in enumerate(grads)
        )

    def construct(self) -> Tensor:
        return self.optimizer(self.grads)

    def step(self) -> None:
        self()
        self.optimizer.global_step.asnumpy()  # waits for the update


def contender(name: str, grads: Sequence[np.ndarray]) -> tuple[Call, Callable[[], np.ndarray]]:
    """A step from zero weights, and a function that gives the last parameter's weights."""
    if name in PEERS:
        params = [torch.zeros(grad.shape) for grad in grads]
        for param, grad in zip(params, grads):
            param.grad = torch.from_numpy(grad)
        return PEERS[name](params).step, params[-1].numpy
    weights = [Parameter(np.zeros_like(grad), f"w{index}") for index, grad in enumerate(grads)]
    optimizer = OURS[name](weights)
    if name.endswith(" direct"):  # called from Python as PyTorch's are, so no graph is launched
        return partial(optimizer, tuple(map(Tensor, grads))), weights[-1].asnumpy
    return _Compiled(optimizer, grads).step, weights[-1].asnumpy


def first_update(name: str, grad: np.ndarray) -> np.ndarray:
    """What a Muon's first step should give, by its own map of singular values through an SVD."""
    method = "rational" if "rational" in name else "newton_schulz"
    return -RATE * update_scale(grad.shape) * oracle.orthogonalize(grad, method=method)


def measure(shapes: Sequence[Shape], names: Sequence[str], rounds: int) -> dict[str, Any]:
    """The contenders' seconds, and the operations and workspace of our native Muon."""
    random, library = np.random.default_rng(0), native.load()
    grads = [random.standard_normal(shape, np.float32) for shape in shapes]
    calls = {name: contender(name, grads)[0] for name in names}
    flops, workspace = {}, {}
    for name in {"float32", "int16", "bfloat16", "rational", "rational int16"} & set(names):
        library.release_workspace()
        library.take_flops()
        calls[name]()
        flops[name] = library.take_flops()
        workspace[name] = library.workspace_bytes() / (4 * max(s[-2] * s[-1] for s in shapes))
    return {"seconds": alternate(calls, rounds, warm_up=1), "flops": flops, "workspace": workspace}


def errors(shape: Shape, names: Sequence[str]) -> dict[str, dict[str, float]]:
    """Each Muon's relative error against the SVD, for five kinds of gradient."""
    random, rank = np.random.default_rng(1), min(shape)
    left, right = (np.linalg.qr(random.standard_normal((size, rank)))[0] for size in shape)
    order = np.arange(1.0, rank + 1)
    kinds = {
        "gaussian": random.standard_normal(shape),
        "power law": (left / order) @ right.T,
        "rank 4": (left * (order <= 4)) @ right.T,
        "repeated rows": np.tile(random.standard_normal(shape[1]), (shape[0], 1)),
        "equal entries": np.ones(shape),
    }
    found: dict[str, dict[str, float]] = {}
    for kind, grad in kinds.items():
        grad = grad.astype(np.float32)
        for name in names:
            expected = first_update(name, grad)
            step, weights = contender(name, [grad])
            step()
            error = np.linalg.norm(weights() - expected) / np.linalg.norm(expected)
            found.setdefault(name, {})[kind] = float(error)
    return found


def peak_rate(dtype: Any) -> float:
    """The best FLOP/s of a square product in PyTorch, or for float32 also in NumPy or oneDNN."""
    best, threads = 0.0, native.load().threads
    for size in (768, 1536):
        x = torch.randn(size, size).to(dtype)
        products = [(1, partial(torch.mm, x, x))]
        if dtype == torch.float32:
            products.append((1, partial(np.matmul, x.numpy(), x.numpy())))
            if native.load().blas == "onednn":
                products.append((threads, partial(_on_each_thread, x.numpy(), threads)))
        for count, product in products:
            time.sleep(0.2)  # until the threads of the one before have stopped spinning
            best = max(best, count * 2 * size**3 / min(seconds(product) for _ in range(8)))
    return best


def _on_each_thread(x: np.ndarray, threads: int) -> None:
    sgemm, n = machine.find_sgemm("onednn"), c_int64(len(x))

    def product(out: np.ndarray) -> None:
        a, c, plain = c_void_p(x.ctypes.data), c_void_p(out.ctypes.data), c_char(b"N")
        sgemm(plain, plain, n, n, n, c_float(1), a, n, a, n, c_float(0), c, n)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(product, [np.empty_like(x) for _ in range(threads)]))


def growth(rounds: int) -> dict[str, dict[str, float]]:
    """From 100 to 1,000 matrices: the seconds to the first update, and per step."""
    _first_updates(10)  # warms MindSpore up
    found, calls = {}, {}
    for count in ("100", "1000"):
        found[count], steps = _first_updates(int(count))
        calls.update({f"{count} {name}": call for name, call in steps.items()})
    for label, taken in alternate(calls, rounds).items():
        count, name = label.split()
        found[count][f"{name}, per step"] = taken
    return found


def _first_updates(count: int) -> tuple[dict[str, float], dict[str, Call]]:
    """Called directly and in a graph: the seconds to build and update once, and the calls."""
    random = np.random.default_rng(count)
    weights = [Parameter(np.zeros((64, 192), np.float32), f"w{i}") for i in range(count)]
    arrays = [random.standard_normal((64, 192), np.float32) for _ in weights]
    grads = tuple(map(Tensor, arrays))
    start = time.perf_counter()
    optimizer = Muon(weights, backend="native")
    building, compiled = time.perf_counter() - start, _Compiled(optimizer, arrays)
    calls = {"direct": lambda: optimizer(grads), "compiled": compiled.step}
    first = {f"{name}, first update": building + seconds(call) for name, call in calls.items()}
    return first, calls
