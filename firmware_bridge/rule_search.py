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

from firmware_bridge.link import Progress
from kneron_mdl.graph import MaxPool
from kneron_mdl.npu_sim.program import decode
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.simulator import Simulator
from kneron_mdl.npu_sim.steps import Compute
from kneron_mdl.parser import Model

_CLEARLY_BETTER = 0.6  # of the distance so far
_CLEARLY_WORSE = 1.6
_TOO_SMALL = 0.35
_PUT_OFF = 6  # the cost of such a choice; any other costs 1

Choices = Mapping[str, Sequence[str]]


@dataclass(frozen=True, eq=False)
class Case:
    """One run on the board."""

    model: Model
    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]


def unused_rules(model: Model) -> set[str]:
    """The rules that no command of the model depends on."""
    steps = [step for step in decode(model).steps if isinstance(step, Compute)]
    finishes = [step.finish for step in steps]
    pools: list[MaxPool] = [step.pool for step in steps if step.pool]
    used = {
        "scale_": any(finish.scale for finish in finishes),
        "slope_": any(finish.slope for finish in finishes),
        "total_": any(finish.global_sum for finish in finishes),
        "average_": any(finish.global_sum for finish in finishes),
        "pool_": any(max(pool.pads) > 0 for pool in pools),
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
        self._unused = {id(case.model): unused_rules(case.model) for case in cases}
        self._results: dict[tuple[Case, Rules], np.ndarray] = {}
        self._refuted: set[Rules] = set()

    def find(self, tries: int) -> Rules | None:
        """Rules that explain every case, if `tries` simulations are enough to find them."""
        self._limit = tries
        centre: Rules | None = Rules()
        try:
            while centre is not None:
                witness = next((case for case in self._cases if self._miss(case, centre)), None)
                if witness is None:
                    return centre
                self._refuted.add(centre)
                centre = self._improve(centre, witness)
            self.exhausted = True
        except _OutOfTries:
            pass
        finally:
            self._limit = None
        return None

    def alternatives(self, rules: Rules) -> dict[str, list[str]]:
        """For each rule, its other choices that explain every case as well."""
        changes = list(self._changes(rules))
        fitting: dict[str, list[str]] = {}
        for done, (rule, choice) in enumerate(changes, 1):
            other = replace(rules, **{rule: choice})
            if other not in self._refuted and not any(self._miss(c, other) for c in self._cases):
                fitting.setdefault(rule, []).append(choice)
            self._progress("rule out others", done, len(changes))
        return fitting

    def _improve(self, centre: Rules, witness: Case) -> Rules | None:
        """Rules not yet refuted that come clearly closer to the board on this case."""
        miss = self._miss(witness, centre)
        costs = {}
        for rule, choice in self._changes(centre):
            other = replace(centre, **{rule: choice})
            if self._is_better(witness, other, miss):
                return other
            moved = _distance(self._simulate(witness, other), self._simulate(witness, centre))
            hopeless = (
                moved < _TOO_SMALL * miss or self._miss(witness, other) > _CLEARLY_WORSE * miss
            )
            costs[rule, choice] = _PUT_OFF if hopeless else 1
        for other in self._combinations(centre, costs):
            if self._is_better(witness, other, miss):
                return other
        return None

    def _is_better(self, witness: Case, rules: Rules, miss: float) -> bool:
        return rules not in self._refuted and self._miss(witness, rules) < _CLEARLY_BETTER * miss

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
        unused = self._unused[id(case.model)]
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


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.reshape(-1) for array in arrays])


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.abs(a.astype(np.float64) - b).sum())
