"""One optimizer step of ours and of each peer, on the same gradients."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char, c_float, c_int64, c_void_p
from functools import partial
from typing import Any

import numpy as np
import torch
from mindspore import Parameter, Tensor, nn

from ms_optim import native
from ms_optim.accuracy import oracle
from ms_optim.benchmarks.timing import alternate, seconds
from ms_optim.benchmarks.workloads import Shape
from ms_optim.native import machine
from ms_optim.optimizers import AdamW, Muon

Call = Callable[[], Any]
_JORDAN = 3.4445, -4.7750, 2.0315
OURS: dict[str, Callable[[Any], nn.Optimizer]] = {
    "float32": lambda params: Muon(params, backend="native"),
    "bfloat16": lambda params: Muon(params, backend="native", precision="bfloat16"),
    "normuon": lambda params: Muon(params, backend="native", neuron_beta=0.95),
    "cautious": lambda params: Muon(params, backend="native", cautious_decay=True),
    "graph": lambda params: Muon(params, backend="graph"),
    "adamw": lambda params: AdamW(params, weight_decay=0.1, backend="native"),
    "mindspore adamw": lambda params: nn.AdamWeightDecay(params, weight_decay=0.1),
}


class TorchFloat32Muon(torch.optim.Optimizer):
    """The same update as ours, written as a PyTorch user would write it in float32."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, {})

    def step(self) -> None:
        a, b, c = _JORDAN
        for p in self.param_groups[0]["params"]:
            if "m" not in self.state[p]:
                self.state[p]["m"] = torch.zeros_like(p)
            m = self.state[p]["m"]
            torch.add(p.grad, m, alpha=0.95, out=m)
            x = p.grad.add(m, alpha=0.95)
            tall = p.shape[0] > p.shape[1]
            x = (x.T if tall else x).div_(x.norm())
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            p.mul_(1 - 0.02 * 0.1).add_(x.T if tall else x, alpha=-0.02 * _scale(p.shape))


PEERS: dict[str, Callable[[Any], Any]] = {
    "torch float32": TorchFloat32Muon,
    "torch muon": lambda params: torch.optim.Muon(params, 0.02, adjust_lr_fn="match_rms_adamw"),
    "torch adamw": lambda params: torch.optim.AdamW(params, weight_decay=0.1, fused=True),
}


def contender(name: str, grads: Sequence[np.ndarray]) -> tuple[Call, Callable[[], np.ndarray]]:
    """A step from zero weights, and a function that gives the last matrix's weights."""
    if name in PEERS:
        matrices = [matrix for grad in grads for matrix in grad.reshape(-1, *grad.shape[-2:])]
        params = [torch.zeros(matrix.shape) for matrix in matrices]
        for param, matrix in zip(params, matrices):
            param.grad = torch.tensor(matrix)
        return PEERS[name](params).step, params[-1].numpy
    weights = [Parameter(np.zeros_like(grad), f"w{index}") for index, grad in enumerate(grads)]
    optimizer, given = OURS[name](weights), tuple(Tensor(grad.copy()) for grad in grads)

    def step() -> None:
        optimizer(given)
        optimizer.global_step.asnumpy()  # waits for the update

    return step, lambda: weights[-1].asnumpy().reshape(-1, *grads[-1].shape[-2:])[-1]


def measure(shapes: Sequence[Shape], names: Sequence[str], rounds: int) -> dict[str, Any]:
    """The contenders' seconds, and the operations and workspace of our native Muon."""
    random, library = np.random.default_rng(0), native.load()
    grads = [random.standard_normal(shape, np.float32) for shape in shapes]
    calls = {name: contender(name, grads)[0] for name in names}
    flops, workspace = {}, {}
    for name in {"float32", "bfloat16"} & set(names):
        library.release_workspace()
        library.take_flops()
        calls[name]()
        flops[name] = library.take_flops()
        workspace[name] = library.workspace_bytes() / (4 * max(s[-2] * s[-1] for s in shapes))
    return {"seconds": alternate(calls, rounds, warm_up=1), "flops": flops, "workspace": workspace}


def errors(shape: Shape, names: Sequence[str]) -> dict[str, dict[str, float]]:
    """Each Muon's relative error against the SVD, for three kinds of gradient."""
    random, rank = np.random.default_rng(1), min(shape)
    left, right = (np.linalg.qr(random.standard_normal((size, rank)))[0] for size in shape)
    order = np.arange(1.0, rank + 1)
    kinds = {
        "gaussian": random.standard_normal(shape),
        "power law": (left / order) @ right.T,
        "rank 4": (left * (order <= 4)) @ right.T,
    }
    found: dict[str, dict[str, float]] = {}
    for kind, grad in kinds.items():
        grad = grad.astype(np.float32)
        expected = -0.02 * _scale(shape) * oracle.orthogonalize(grad)
        for name in names:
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


class _Compiled(nn.Cell):
    def __init__(self, optimizer: nn.Optimizer) -> None:
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer

    def construct(self, *grads: Tensor) -> Tensor:
        return self.optimizer(grads)


def _first_updates(count: int) -> tuple[dict[str, float], dict[str, Call]]:
    """Called directly and in a graph: the seconds to build and update once, and the calls."""
    random = np.random.default_rng(count)
    weights = [Parameter(np.zeros((64, 192), np.float32), f"w{i}") for i in range(count)]
    grads = tuple(Tensor(random.standard_normal((64, 192), np.float32)) for _ in weights)
    start = time.perf_counter()
    optimizer = Muon(weights, backend="native")
    building, compiled = time.perf_counter() - start, _Compiled(optimizer)
    calls = {"direct": lambda: optimizer(grads), "compiled": lambda: compiled(*grads).asnumpy()}
    first = {f"{name}, first update": building + seconds(call) for name, call in calls.items()}
    return first, calls


def _scale(shape: Sequence[int]) -> float:
    return 0.2 * math.sqrt(max(shape))
