"""Finding the arithmetic rules under which the simulator gives a board's outputs.

In a deep network one wrong rounding disturbs the outputs about as much as several, so the distance
to the board says little until nearly all are right. The search therefore goes through the
combinations, fewest changes first, and uses distances only to put off the choices that change
too little to explain the board, or that make things far worse.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from kneron_mdl._support.progress import Progress
from kneron_mdl.graph import MaxPool
from kneron_mdl.npu_sim.program import decode
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.simulator import Simulator
from kneron_mdl.npu_sim.steps import computations
from kneron_mdl.parser import Model

RULING_OUT = "rule out others"  # the stage that follows once some rules fit

_CLEARLY_BETTER = 0.5  # of the distance so far
# The cost of a change; combinations are tried in the order of their sums.
_LIKELY, _UNLIKELY, _FAR_WORSE, _WITHOUT_EFFECT = 1, 3, 6, 20

Choices = Mapping[str, Sequence[str]]


@dataclass(frozen=True, eq=False)
class Case:
    """One run on the board."""

    model: Model
    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]


def unused_rules(model: Model) -> set[str]:
    """The rules that no command of the model depends on."""
    steps = [part for step in decode(model).steps for part in computations(step)]
    finishes = [step.finish for step in steps]
    pools: list[MaxPool] = [step.pool for step in steps if step.pool]
    copies = [step for step in steps if step.unit == "PFUNC" and not step.finish.global_sum]
    used = {
        "block_": any(finish.sum_shift.max() > 0 for finish in finishes),
        "scale_": any(finish.scale for finish in finishes),
        "slope_": any(finish.slope for finish in finishes),
        "total_": any(finish.global_sum for finish in finishes),
        "average_": any(finish.global_sum for finish in finishes),
        "pool_": any(max(pool.pads) > 0 for pool in pools),
        "shift_": any(
            finish.bias_shift.max() > 0 or (finish.gain is not None and finish.gain.min() < 0)
            for finish in finishes
        ),
        "low_bit": any(finish.bits == 15 for finish in finishes),
        "narrow_": any(
            step.operands[0].packing.span == 2 and step.finish.bits == 8 for step in copies
        ),
    }
    absent = tuple(prefix for prefix, present in used.items() if not present)
    return {rule for rule in Rules.__dataclass_fields__ if rule.startswith(absent)}


class _OutOfTries(Exception):
    pass


class RuleSearch:
    """`cases` should begin with those that are quickest to simulate."""

    def __init__(self, cases: Sequence[Case], choices: Choices, progress: Progress) -> None:
        self.simulations = 0
        self.exhausted = False  # every combination has been ruled out
        self._cases = cases
        self._choices = choices
        self._progress = progress
        self._limit: int | None = None
        models = {case.model.id: case.model for case in cases}
        self._unused = {model.id: unused_rules(model) for model in models.values()}
        self._results: dict[tuple[Case, Rules], np.ndarray] = {}

    def find(self, tries: int) -> Rules | None:
        """Rules that explain every case, if `tries` simulations are enough to find them."""
        self._limit = tries
        centre: Rules | None = Rules()
        try:
            while centre is not None and (count := self._explained(centre)) < len(self._cases):
                centre = self._improve(centre, count)
            self.exhausted = centre is None
        except _OutOfTries:
            centre = None
        self._limit = None
        return None if centre is None else self._plainest(centre)

    def alternatives(self, rules: Rules) -> dict[str, list[str]]:
        """For each rule, its other choices that explain every case as well."""
        changes = list(self._changes(rules))
        fitting: dict[str, list[str]] = {}
        self._progress(RULING_OUT, 0, len(changes))
        for done, (rule, choice) in enumerate(changes, 1):
            if self._fits(replace(rules, **{rule: choice}), len(self._cases)):
                fitting.setdefault(rule, []).append(choice)
            self._progress(RULING_OUT, done, len(changes))
        return fitting

    def _plainest(self, rules: Rules) -> Rules:
        """Go back to the simulator's own choice wherever the cases allow it."""
        for rule, choices in self._choices.items():
            other = replace(rules, **{rule: choices[0]})
            rules = other if self._fits(other, len(self._cases)) else rules
        return rules

    def _explained(self, rules: Rules) -> int:
        """How many cases, from the first on, come out as on the board."""
        wrong = (index for index, case in enumerate(self._cases) if self._miss(case, rules))
        return next(wrong, len(self._cases))

    def _fits(self, rules: Rules, count: int) -> bool:
        return not any(self._miss(case, rules) for case in self._cases[:count])

    def _improve(self, centre: Rules, count: int) -> Rules | None:
        """Rules that still explain `count` cases, and come clearly closer on the next."""
        witness = self._cases[count]
        miss = self._miss(witness, centre)

        def is_better(rules: Rules) -> bool:
            return self._fits(rules, count) and self._miss(witness, rules) < _CLEARLY_BETTER * miss

        costs = {}
        for rule, choice in self._changes(centre):
            other = replace(centre, **{rule: choice})
            if is_better(other):
                return other
            costs[rule, choice] = _FAR_WORSE
            if self._fits(other, count):
                moved = _distance(self._simulate(witness, other), self._simulate(witness, centre))
                costs[rule, choice] = _cost(moved / miss, self._miss(witness, other) / miss)
        return next(filter(is_better, self._combinations(centre, costs)), None)

    def _changes(self, rules: Rules) -> Iterator[tuple[str, str]]:
        for rule, choices in self._choices.items():
            yield from ((rule, choice) for choice in choices if choice != getattr(rules, rule))

    def _combinations(self, centre: Rules, costs: Mapping[tuple[str, str], int]) -> Iterator[Rules]:
        pairs = [[(rule, choice) for choice in each] for rule, each in self._choices.items()]
        ranked = sorted(itertools.product(*pairs), key=lambda c: sum(costs.get(p, 0) for p in c))
        return (replace(centre, **dict(combination)) for combination in ranked)

    def _miss(self, case: Case, rules: Rules) -> float:
        return _distance(self._simulate(case, rules), _joined(case.outputs))

    def _simulate(self, case: Case, rules: Rules) -> np.ndarray:
        unused = self._unused[case.model.id]
        rules = replace(rules, **{rule: getattr(Rules, rule) for rule in unused})
        if (case, rules) not in self._results:
            if self._limit is not None:
                if self.simulations >= self._limit:
                    raise _OutOfTries
                self._progress("try rules", self.simulations, self._limit)
            self.simulations += 1
            with closing(Simulator(case.model, rules=rules)) as simulator:
                self._results[case, rules] = _joined(simulator.run(case.inputs))
        return self._results[case, rules]


def _cost(moved: float, miss: float) -> int:
    """How late to try a choice that moves the outputs so far and then misses the board by so much,
    both as multiples of the present miss. The limits only order the search; none rules out."""
    if moved == 0:
        return _WITHOUT_EFFECT
    if miss > 3:
        return _FAR_WORSE
    return _UNLIKELY if moved < 0.35 or miss > 1.6 else _LIKELY


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(-1) for array in arrays])


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.abs(a.astype(np.float64) - b).sum())
