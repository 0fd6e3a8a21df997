"""Real compiled programs on the simulated cluster. Expected values are worked out by hand."""

import os
from dataclasses import replace
from functools import partial

import mindspore as ms
import numpy as np
import pytest
from mindspore import Parameter, Tensor, mint, nn, ops
from mindspore.communication import create_group, get_rank

from ms_optim.accuracy.reference import round_to_bfloat16
from ms_optim.simulation import (
    Cluster,
    Cost,
    HangError,
    Job,
    StandIn,
    Step,
    UnknownOperatorError,
    compile_ranks,
    cost,
    on_ranks,
)
from tests.support import normal

WORLD = 3


class Collectives(nn.Cell):
    def __init__(self):
        super().__init__()
        rank = get_rank()
        self.gather, self.most = ops.AllGather(), ops.AllReduce("max")
        self.scatter, self.swap = ops.ReduceScatter(), ops.AlltoAll(WORLD, 0, 1)
        self.uneven, self.sends, self.expects = ops.AlltoAllV(), (1, 2, 3), (rank + 1,) * WORLD
        self.broadcast = None
        if rank:
            create_group("pair", [1, 2])
            self.broadcast = ops.Broadcast(1, "pair")

    def construct(self, x):
        shared = x if self.broadcast is None else self.broadcast((x,))[0]
        uneven = self.uneven(x.reshape(-1), self.sends, self.expects)
        return self.gather(x), self.most(x), self.scatter(x), self.swap(x), uneven, shared


def job_of(cell, *shapes):
    return Job(cell(), [Tensor(np.zeros(shape, np.float32)) for shape in shapes])


@pytest.fixture(scope="module")
def collectives():
    return compile_ranks(partial(job_of, Collectives, (3, 2)), WORLD)


def test_collectives_deliver_what_they_should(collectives):
    x = normal((WORLD, 3, 2))
    for rank, outputs in enumerate(Cluster(collectives).call([[part] for part in x])):
        uneven = x.reshape(WORLD, 6)[:, [slice(0, 1), slice(1, 3), slice(3, 6)][rank]].ravel()
        expected = (
            x.reshape(9, 2),
            x.max(0),
            x.sum(0)[[rank]],
            x[:, rank].reshape(1, 6),
            uneven,
            x[2 if rank else 0],
        )
        for actual, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)


def test_traffic_counts_only_what_comes_from_other_ranks(collectives):
    # x has 24 bytes: gathering brings 48, a ring 32, its first half 16, and all-to-all 16.
    uneven, broadcast = [8, 16, 24], [0, 24, 0]
    expected = [112 + a + b for a, b in zip(uneven, broadcast)]
    assert [cost(program).received for program in collectives] == expected


def changed(program, kind, change):
    nodes = [change(node) if node.kind == kind else node for node in program.main.nodes]
    return replace(program, main=replace(program.main, nodes=nodes))


def with_settings(**settings):
    return lambda node: replace(node, settings=node.settings | settings)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("AllReduce", lambda node: replace(node, kind="Identity")),
        ("AllReduce", lambda node: replace(node, type=replace(node.type, dtype="bfloat16"))),
        ("AllReduce", lambda node: replace(node, type=replace(node.type, shape=(6,)))),
        ("AllReduce", with_settings(op="sum")),
        ("Broadcast", with_settings(root_rank=0)),
        ("Broadcast", with_settings(group="another")),
        ("AlltoAllV", lambda node: replace(node, inputs=(*node.inputs[:2], node.inputs[1]))),
    ],
    ids=["missing", "type", "shape", "reduction", "root", "group", "counts"],
)
def test_collectives_that_differ_between_ranks_are_a_hang(collectives, kind, change):
    programs = [collectives[0], changed(collectives[1], kind, change), collectives[2]]
    with pytest.raises(HangError, match=rf"(?s)would hang.*{kind}"):
        Cluster(programs).call([[normal((3, 2))]] * WORLD)


def test_an_unknown_operator_is_an_error(collectives):
    unknown = changed(collectives[0], "AllReduce", lambda node: replace(node, kind="Cholesky"))
    with pytest.raises(UnknownOperatorError, match="Cholesky"):
        Cluster([unknown, *collectives[1:]]).call([[normal((3, 2))]] * WORLD)
    with pytest.raises(UnknownOperatorError, match="Cholesky"):
        cost(unknown)


class Branching(nn.Cell):
    def __init__(self):
        super().__init__()
        self.total = Parameter(Tensor(np.ones((4, 4), np.float32)), "total")

    def construct(self, x):
        narrow = x.astype(ms.bfloat16)
        product = ops.matmul(narrow, narrow).astype(ms.float32)
        before = self.total * 1.5
        if ops.isfinite(product).all():
            before = ops.depend(before, ops.assign_add(self.total, product))
        return before


def test_a_plain_cell_branches_writes_and_rounds_as_declared():
    cluster = Cluster(compile_ranks(partial(job_of, Branching, (4, 4)), 1))
    x = normal((4, 4))
    narrow = round_to_bfloat16(x)
    expected = 1 + round_to_bfloat16(narrow.astype(np.float64) @ narrow)
    np.testing.assert_array_equal(cluster.call([[x]])[0], np.full((4, 4), 1.5))
    np.testing.assert_array_equal(cluster.call([[x * np.inf]])[0], 1.5 * expected)
    np.testing.assert_array_equal(cluster.whole("total"), expected)


class Scheduled(nn.Optimizer):
    def construct(self, gradients):
        rate = self.rate(self.global_step.astype(ms.float32))
        return ops.assign_sub(self.parameters[0], ops.Mul()(gradients[0], rate))

    def rate(self, step):
        if step > 1:
            return ops.Exp()(ops.Sqrt()(step))
        return ops.Cos()(step)


def scheduled_job():
    weight = Parameter(Tensor(np.zeros((2, 4), np.float32)), "w")
    step = Step(StandIn([weight], [(1, 1)], 1), Scheduled(1.0, [weight]))
    return Job(step, [Tensor(np.ones(1, np.float32))])


def test_a_branch_within_the_update_is_run_and_its_longer_side_counted():
    programs = compile_ranks(scheduled_job, 1)
    cluster = Cluster(programs)
    cluster.load({"global_step": [4]})
    cluster.update({"w": normal((2, 4))})
    np.testing.assert_allclose(cluster.whole("w"), -np.exp(2) * normal((2, 4)), 1e-6)
    # A cast, a comparison, the longer side's two, a product and the write.
    assert cost(programs[0]).operators == 6


class Counted(nn.Cell):
    def __init__(self):
        super().__init__()
        self.offset = Tensor(np.ones((8, 8), np.float32))

    def construct(self, x):
        top = mint.narrow(x, 0, 0, 4)  # a view of one run of memory
        gram = ops.MatMul(transpose_a=True)(top, top)
        left, _ = ops.Split(1, 2)(ops.Sqrt()(ops.Add()(gram, self.offset)))
        return ops.Exp()(left.reshape(-1))


def test_cost_is_as_counted_by_hand():
    (program,) = compile_ranks(partial(job_of, Counted, (6, 8)), 1)
    # Four results of 256 bytes and one of 128. Two are alive at once, beside the constant.
    assert cost(program) == Cost(flops=2 * 8 * 8 * 4, operators=5, written=1152, peak=768)


SHAPES = {"rows": (8, 6), "columns": (4, 6), "whole": (4, 2), "odd": (3, 2)}


class Descent(nn.Optimizer):
    def construct(self, gradients):
        return self.hyper_map(ops.assign_sub, self.parameters, gradients)


def sharded_job():
    params = [Parameter(Tensor(normal(shape)), name) for name, shape in SHAPES.items()]
    network = StandIn(params, [(2, 1), (1, 2), (1, 1), (1, 1)], 4)
    return Job(Step(network, Descent(1.0, params)), [Tensor(np.ones(4, np.float32))])


def test_each_rank_updates_the_shard_that_the_compiler_gave_it():
    programs = compile_ranks(
        sharded_job,
        4,
        parallel_mode="semi_auto_parallel",
        full_batch=True,
        enable_parallel_optimizer=True,
        parallel_optimizer_config={
            "optimizer_weight_shard_size": 2,
            "parallel_optimizer_threshold": 0,
        },
    )
    cluster = Cluster(programs)
    cluster.update({name: normal(shape, 1) for name, shape in SHAPES.items()})
    expected = {name: normal(shape) - normal(shape, 1) for name, shape in SHAPES.items()}
    for rank, state in enumerate(cluster.state):
        share, part = divmod(rank, 2)
        assert np.array_equal(state["rows"], np.split(expected["rows"], 4)[2 * part + share])
        columns = np.split(expected["columns"], 2, 1)[part]
        assert np.array_equal(state["columns"], np.split(columns, 2)[share])
        assert np.array_equal(state["whole"], np.split(expected["whole"], 2)[rank % 2])
        assert np.array_equal(state["odd"], expected["odd"])
    assert np.array_equal(cluster.whole("columns"), expected["columns"])
    assert cost(programs[0]) == Cost(operators=4, written=4 * (12 + 6 + 4 + 6))
    cluster.state[0]["odd"] += 1
    with pytest.raises(ValueError, match="odd: rank 0 differs"):
        cluster.whole("odd")


def fail_on_rank_1(how):
    if get_rank() == 1 and how == "exit":
        os._exit(9)
    if get_rank() == 1:
        raise KeyError("lost")


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [("raise", KeyError, "lost"), ("exit", RuntimeError, "rank 1's process ended with status 9")],
)
def test_a_ranks_failure_is_raised(how, kind, message):
    with pytest.raises(kind, match=message):
        on_ranks(partial(fail_on_rank_1, how), 3, jobs=2)


def test_a_rank_outside_the_world_is_refused():
    with pytest.raises(ValueError, match="rank 4 is outside a world of 4"):
        on_ranks(get_rank, 4, [4])
