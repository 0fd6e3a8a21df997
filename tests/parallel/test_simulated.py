"""Small networks under semi_auto_parallel, on the simulated cluster."""

from functools import partial

from ms_optim import Experts, Fused
from tests.simulation.networks import Weight, compile_network, errors, muon

WEIGHTS = [
    Weight("qkv", (48, 8), 0, Fused((2, 1, 1), groups=2)),
    Weight("out", (8, 16), 1),
    Weight("experts", (32, 12), 0, Experts(4, 2, "columns")),
    Weight("router", (4, 8)),
    Weight("gain", (8,)),
]


def test_tp_op_and_experts_match_the_svd():
    programs = compile_network(WEIGHTS, partial(muon, precision="float32"), world=8, tp=2, op=2)
    assert max(errors(programs, WEIGHTS).values()) < 1e-4
