"""`before_train_epoch` for a second time, as a run goes on in the middle of that epoch."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..engine.hyperparameters.rates import Rates
from .hook import Hook, overrides
from .random_state import Generators, State


@contextmanager
def epoch_start_again(
    hooks: Sequence[Hook], rates: Rates, generators: Generators, draws: State
) -> Iterator[None]:
    """The stage gets the `draws` that it had before, and leaves the hooks' states as they are."""
    acting = (hook for hook in hooks if overrides(hook, "before_train_epoch"))
    stateful = (hook for hook in acting if overrides(hook, "state_dict"))
    states = [(hook, copy.deepcopy(hook.state_dict())) for hook in stateful]
    before = copy.deepcopy(rates.saved())
    with generators.replaying(draws):
        yield
    for hook, state in states:
        hook.load_state_dict(state)
    if rates.saved() != before:  # a rate that is set anew cannot be told from one scaled twice
        warnings.warn(
            "a hook has changed a rate in before_train_epoch, which runs again as the run goes on "
            "in mid-epoch; to change it only once, do so if trainer.inner_iter == 0",
            stacklevel=2,
        )
