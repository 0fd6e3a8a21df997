import pytest

from ms_optim import SOAP
from tests.optimizers.cases import SHAPES, build
from tests.support import array, error, gradients, parameters, tensors

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("AdamW", {"amsgrad": True, "betas": (0.8, 0.9)}),
        ("AdamW", {"maximize": True, "eps": 1e-2}),
        ("AdamW", {"amsgrad": True, "maximize": True}),
        ("Adam", {}),
    ],
)
def test_a_hundred_steps_match_pytorch(name, options, backend):
    params = parameters(SHAPES)
    starts = [array(param) for param in params]
    twins = [torch.tensor(start, dtype=torch.float64, requires_grad=True) for start in starts]
    theirs = getattr(torch.optim, name)(twins, lr=0.01, weight_decay=0.1, **options)
    if name == "Adam":
        options = {"adam_w_mode": False}
    ours = build(name, params, learning_rate=0.01, weight_decay=0.1, backend=backend, **options)
    for step in range(100):
        grads = gradients(params, step)
        ours(tensors(grads))
        for twin, grad in zip(twins, grads):
            twin.grad = torch.tensor(grad, dtype=torch.float64)
        theirs.step()
    for param, twin, start in zip(params, twins, starts):
        assert error(array(param), twin.detach().numpy(), start) < 1e-5


def changes(ours, kind, steps, **options):
    """How far our weights move, and a PyTorch optimizer's on the same gradients."""
    starts = [array(param) for param in ours.parameters]
    twins = [torch.tensor(start, requires_grad=True) for start in starts]
    theirs = kind(twins, **options)
    for step in range(steps):
        grads = gradients(ours.parameters, step)
        ours(tensors(grads))
        for twin, grad in zip(twins, grads):
            twin.grad = torch.tensor(grad)
        theirs.step()
    triples = zip(ours.parameters, twins, starts)
    return [(array(param) - start, twin.detach().numpy() - start) for param, twin, start in triples]


def test_twenty_five_updates_of_soap_match_a_peer():
    peer = pytest.importorskip("pytorch_optimizer").SOAP
    shapes = {"a": (12, 12), "twin": (12, 12), "one_sided": (40, 6)}
    ours = SOAP(parameters(shapes), max_precond_dim=32)
    for found, expected in changes(ours, peer, 26, max_precondition_dim=32):
        assert error(found, expected) < 1e-3


def test_a_hundred_steps_of_lion_match_a_peer():
    peer = pytest.importorskip("pytorch_optimizer").Lion
    ours = build("Lion", parameters(SHAPES), learning_rate=0.01, weight_decay=0.1)
    for found, expected in changes(ours, peer, 100, lr=0.01, weight_decay=0.1):
        assert error(found, expected) < 1e-5


@pytest.mark.parametrize(
    ("ours", "theirs"), [("original",) * 2, ("match_adamw", "match_rms_adamw")]
)
def test_muons_scalings_match_pytorchs(ours, theirs):
    """To the rounding of its bfloat16 iteration. Another scaling would be 70% off or more."""
    optimizer = build("Muon", parameters({"tall": (96, 24), "wide": (24, 96)}), scaling=ours)
    for found, expected in changes(optimizer, torch.optim.Muon, 10, lr=0.02, adjust_lr_fn=theirs):
        assert error(found, expected) < 2e-2
