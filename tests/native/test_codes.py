"""The kernels' 8-bit state and masters."""

import numpy as np
import pytest

from tests.native.raw_codes import check_codes, problem, run


def test_each_kernel_follows_the_reference_in_memory_and_in_a_file(library):
    library.use_threads(3)
    check_codes(library)


@pytest.mark.parametrize("name", ["adamw", "adam", "amsgrad"])
def test_vectors_and_plain_loops_give_the_same_bits(library, name):
    start, grads = problem((67, 515))
    start[0], grads[0][:3] = 0, 0
    grads = [grad * np.float32(10.0) ** (np.arange(515) // 7 % 30 - 25) for grad in grads]
    grads = [grad.astype(np.float32) for grad in grads]
    best = run(library, name, start, grads, masters=True)
    library.use_instructions("generic")
    for ours, plain in zip(best, run(library, name, start, grads, masters=True)):
        np.testing.assert_array_equal(ours, plain)


def test_too_few_scales_are_refused(library):
    with pytest.raises(ValueError, match="another number of scales"):
        run(library, "adamw", *problem((3, 11)), groups=1)
