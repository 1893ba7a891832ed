"""The warning about a learning rate that changed between a load and the first step."""

import pytest
import torch

from numguard import NumguardWarning, load_optimizer_state, optimizer_state_dict
from tests.training.runs import guarded_step, make_guard

pytestmark = pytest.mark.filterwarnings("error::numguard.NumguardWarning")


def schedule(guard):
    return torch.optim.lr_scheduler.LambdaLR(guard.optimizers[0], lambda step: 0.1**step)


def load(guard, **options):
    old = make_guard()
    scheduler = schedule(old)
    for index in range(3):
        guarded_step(old, index)
        scheduler.step()
    state = optimizer_state_dict(old.model, old.optimizers[0])
    load_optimizer_state(guard.model, guard.optimizers[0], state, **options)


def test_a_scheduler_built_after_the_load_is_warned_of_once():
    guard = make_guard()
    load(guard)
    schedule(guard)
    with pytest.warns(NumguardWarning, match=r"group 0: saved 1e-05, now 0\.01"):
        guarded_step(guard, 0)
    assert not guarded_step(guard, 1).skipped


@pytest.mark.parametrize(("factor", "dry_run"), [(1, False), (0.6, False), (2, False), (99, True)])
def test_a_rate_that_is_near_or_was_not_loaded_is_fine(factor, dry_run):
    guard = make_guard()
    schedule(guard)
    load(guard, dry_run=dry_run)
    guard.optimizers[0].param_groups[0]["lr"] *= factor
    assert not guarded_step(guard, 0).skipped
