from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from ms_optim.swap.policy import BlockProfile, search

small = st.integers(1, 20)


@given(st.lists(st.builds(BlockProfile, small, small, small, small), min_size=1, max_size=5), small)
def test_it_finds_the_quickest_of_all_plans_that_fit(blocks, tens):
    room = 10 * tens + 0.9

    def totals(choices):
        pairs = list(zip(blocks, choices))
        return sum(b.held(c) for b, c in pairs), sum(b.saved_seconds(c) for b, c in pairs)

    plans = map(totals, product(("keep", "recompute", "swap"), repeat=len(blocks)))
    held, saved = totals(search(blocks, room))
    assert held <= room
    assert saved == max(seconds for size, seconds in plans if size <= room)


def test_of_equal_blocks_the_last_are_kept():
    assert search([BlockProfile(1, 9, 5, 1)] * 4, 21.5) == ("swap", "recompute", "keep", "keep")
