import pytest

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
