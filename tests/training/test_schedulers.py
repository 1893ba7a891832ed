"""After groups have moved, each goes on with its own schedule, or the load is refused."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler as lrs

from numguard import OptimizerStateError, load_optimizer_state, optimizer_state_dict
from tests.training.matrices import build, make_optimizer, train
from tests.training.runs import assert_identical
from tests.training.test_resume import assert_refused

RATES = {"a": 1e-2, "b": 1e-4, "c": 1e-3}


def rates_of(optimizer, factor):
    return [group["lr"] * factor for group in optimizer.param_groups]


class Decay:
    def __init__(self, level):
        self.level = level

    def __call__(self, step):
        self.level *= 0.9
        return self.level


class FromOutside(lrs.LRScheduler):
    """Its names do not tell which of its lists have one entry for each group."""

    def __init__(self, optimizer):
        self.levels, self.drops, self.band = rates_of(optimizer, 1), [2, 6], (0.5, 0.9)
        self.nested = {"waits": [int(1 / rate) for rate in self.levels]}
        super().__init__(optimizer)

    def get_lr(self):
        factor = self.band[self.last_epoch > self.drops[1]]
        self.levels = [level * factor for level in self.levels]
        return [level / wait for level, wait in zip(self.levels, self.nested["waits"], strict=True)]


SCHEDULES = {
    "lambda": lambda x: lrs.LambdaLR(x, list(map(Decay, rates_of(x, 50)))),
    "restarts": lambda x: lrs.CosineAnnealingWarmRestarts(x, 4),
    "milestones": lambda x: lrs.MultiStepLR(x, [2, 5]),
    "cyclic": lambda x: lrs.CyclicLR(
        x, rates_of(x, 1), rates_of(x, 3), 2, base_momentum=rates_of(x, 9)
    ),
    "one cycle": lambda x: lrs.OneCycleLR(x, rates_of(x, 2), total_steps=20),
    "plateau": lambda x: lrs.ReduceLROnPlateau(x, factor=0.5, patience=0, min_lr=rates_of(x, 0.1)),
    "nested": lambda x: lrs.SequentialLR(
        x,
        [
            lrs.LinearLR(x),
            lrs.CosineAnnealingWarmRestarts(x, 3),
            lrs.LambdaLR(x, lambda step: 0.5**step),
        ],
        [4, 6],
    ),
    "chained": lambda x: lrs.ChainedScheduler(
        [lrs.LambdaLR(x, lambda step: 0.9**step), lrs.ExponentialLR(x, 0.5)]
    ),
    "from outside": FromOutside,
}


class Run:
    def __init__(self, order, schedule="restarts", rates=RATES):
        self.model, self.order = build(order), order
        groups = {letter: rates[letter] for letter in order}
        self.optimizer = make_optimizer(self.model, torch.optim.SGD, groups)
        self.scheduler = SCHEDULES[schedule](self.optimizer)

    def train(self, steps):
        """Returns each letter's rate and momentum at each step."""
        seen = {letter: [] for letter in self.order}
        for _ in range(steps):
            train(self.model, self.optimizer, 1)
            self.scheduler.step(*[1.0] * isinstance(self.scheduler, lrs.ReduceLROnPlateau))
            for letter, group in zip(self.order, self.optimizer.param_groups, strict=True):
                seen[letter].append((group["lr"], group["momentum"]))
        return seen

    def save(self):
        self.train(3)
        state = optimizer_state_dict(self.model, self.optimizer)
        return copy.deepcopy((state, self.scheduler.state_dict()))

    def load(self, saved, **options):
        pairs = [(self.scheduler, saved[1])]
        load_optimizer_state(self.model, self.optimizer, saved[0], schedulers=pairs, **options)

    def state(self):
        return copy.deepcopy((self.optimizer.state_dict(), self.scheduler.state_dict()))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("was", "now"), [("ab", "ba"), ("abc", "bca"), ("abc", "ca")])
def test_each_group_goes_on_with_its_own_schedule(schedule, was, now):
    old, new = Run(was, schedule), Run(now, schedule)
    saved = old.save()
    untouched = copy.deepcopy(saved)
    new.load(saved, on_mismatch="reset")
    expected = old.train(6)
    assert new.train(6) == {letter: expected[letter] for letter in now}
    assert_identical(saved, untouched)


def test_saved_rates_follow_their_groups_even_if_the_new_ones_were_given_by_position():
    old, new = Run("ab"), Run("ba", rates={"b": RATES["a"], "a": RATES["b"]})
    new.load(old.save())
    assert new.train(3) == old.train(3)


def test_a_new_group_keeps_its_own_base_rate():
    new = Run("cba")
    new.load(Run("ab").save(), on_mismatch="reset")
    assert new.scheduler.base_lrs == [RATES[letter] for letter in "cba"]


@pytest.mark.parametrize("order", ["ba", "cab", "b"])
@pytest.mark.parametrize("dry_run", [False, True])
def test_moved_rates_are_refused_until_the_caller_names_its_schedulers(order, dry_run):
    new, (state, _) = Run(order), Run("ab").save()
    options = {"on_mismatch": "reset", "dry_run": dry_run}
    assert_refused(new.model, new.optimizer, state, r"is now \d.*schedulers=", **options)
    assert load_optimizer_state(new.model, new.optimizer, state, schedulers=[], **options).moved


@pytest.mark.parametrize(("order", "rates"), [("ab", RATES), ("ba", dict.fromkeys("ab", 0.1))])
def test_rates_that_stay_in_their_places_need_no_scheduler(order, rates):
    new, (state, _) = Run(order, rates=rates), Run("ab", rates=rates).save()
    assert load_optimizer_state(new.model, new.optimizer, state).verified


@pytest.mark.parametrize("failing", ["dry run", "optimizer", "inner scheduler"])
def test_it_loads_all_or_nothing(failing):
    new, saved = Run("ba", "nested"), Run("ab", "nested").save()
    before, saved[1]["extra"] = new.state(), 1
    if failing == "dry run":
        new.load(saved, dry_run=True)
    else:
        if failing == "optimizer":
            new.optimizer.register_load_state_dict_post_hook(lambda _: 1 / 0)
        else:
            del saved[1]["_schedulers"][2]["lr_lambdas"]
        with pytest.raises(OptimizerStateError, match="nothing was loaded"):
            new.load(saved)
    assert_identical(new.state(), before)


def test_bad_input():
    new, (state, schedule) = Run("ba"), Run("ab").save()
    arguments = new.model, new.optimizer, state
    assert_refused(*arguments, "pairs", TypeError, schedulers=(new.scheduler, schedule))
    stranger = Run("ba").scheduler
    assert_refused(*arguments, "another optimizer", ValueError, schedulers=[(stranger, schedule)])
