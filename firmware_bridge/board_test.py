"""A first test of the compiler on a board: small generated models, one for each kind of form."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from firmware_bridge.certification import REPORT_VERSION, STYLES, check_request, seeded_inputs
from firmware_bridge.rule_search import Case, RuleSearch, unused_rules
from kneron_mdl import __version__, parser
from kneron_mdl._support.notices import KneronWarning
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.errors import DeadlineError, DeviceError, InputError, UnsupportedError
from kneron_mdl.npu_sim.program import candidates, survey
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.simulator import Simulator
from kneron_mdl.runtime.devices import device_chip
from kneron_mdl.runtime.session import Session

if TYPE_CHECKING:
    from kneron_mdl.compiler.targets import Target
    from kneron_mdl.compiler.targets.board_tests import BoardTest

_RADIX = 7
_CLOSE = 3  # output steps; about what a wrong rounding does within a few layers
_NO_ANSWER = (DeviceError, DeadlineError)


@dataclass(frozen=True)
class FormResult:
    """What a board made of one generated model.

    `status` is "holds" if it gave every value of the simulator, under the report's rules; "close"
    or "fails" if not; "recorded" if the simulator cannot say; "no-answer"; or "not-run".
    """

    model_id: int
    subject: str
    needed: bool  # what `compile` writes by default relies on it
    forms: Sequence[str]  # as `compile` reports them
    status: str = "not-run"
    detail: str = ""
    outputs: Sequence[Sequence[int]] = ()  # of each run, if recorded


@dataclass(frozen=True)
class FormsCertificate:
    """`verdict` is "equal", "other-rules" or "unexplained", for the models that are needed."""

    verdict: str
    chip: str
    device: str
    seed: int
    rules: Rules
    results: Sequence[FormResult]

    def to_json(self) -> dict[str, Any]:
        """The report, as `certify` stores it."""
        rules = {rule: getattr(self.rules, rule) for rule in candidates(self.chip)}
        head = {"version": REPORT_VERSION, "tool": f"kneron_mdl {__version__}"}
        return head | asdict(self) | {"rules": rules}


def certify_compiler(
    device: str = "usb",
    target: str | None = None,
    model_id: int | None = None,
    *,
    runs: int = len(STYLES),
    seed: int = 0,
    tries: int = 500,
    device_options: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> FormsCertificate:
    """Compile small models for a board, run them there, and say which generated forms hold.

    Only USB tells the chip, so any other device needs `target`. `model_id` picks one model, which
    then follows the first. The other arguments are those of `certify`.
    """
    from kneron_mdl.compiler.targets import find_target

    check_request(device, runs, seed)
    target = target or device_chip(device, device_options or {})
    if target is None:
        raise InputError(f"{device} does not tell which chip it has; name that with --target")
    chip = find_target(target)
    tests = dict(enumerate(chip.board_tests(), 1))
    if model_id is not None:
        if model_id not in tests:
            raise InputError(f"the {chip.name} has the test models 1 to {len(tests)}")
        tests = {1: tests[1], model_id: tests[model_id]}
    trial = _Trial(device, device_options, runs, seed, tries)
    results = []
    for done, (number, test) in enumerate(tests.items()):
        progress("run on the board", done, len(tests))
        nef, forms = build(test, chip, number)
        results.append(trial.run(nef, FormResult(number, test.subject, test.needed, forms)))
    progress("run on the board", len(tests), len(tests))
    verdict = "equal" if trial.rules == Rules() else "other-rules"
    if any(x.status != "holds" for x in results if x.needed or x.model_id == model_id):
        verdict = "unexplained"
    kind = device.partition(":")[0]
    return FormsCertificate(verdict, chip.name, kind, seed, trial.rules, results)


def build(test: "BoardTest", target: "Target", model_id: int) -> tuple[parser.Nef, list[str]]:
    """The file of one test, and the inferred forms in it."""
    from kneron_mdl.compiler.quantization.graphs import quantize_graph
    from kneron_mdl.compiler.targets import find_target

    graph, target = test.graph, find_target(target.name, inferred_modes=not test.needed)
    source = graph.values[graph.inputs[0]]
    if source.dtype == "float32":
        noise = np.random.default_rng(0).uniform(-1, 1, (4, *source.shape)).astype(np.float32)
        graph = quantize_graph(graph, [[x] for x in noise], radix=_RADIX, target=target)
    model, report = target.emitter(graph, test.preference).build(model_id, silent)
    nef = parser.build_nef([test.changed(model) if test.changed else model])
    return parser.load(nef), list(dict.fromkeys(use.form for use in report.inferred))


class _Trial:
    """Runs models in turn, and keeps the rules under which all that hold so far do."""

    def __init__(
        self, device: str, options: Mapping[str, Any] | None, runs: int, seed: int, tries: int
    ) -> None:
        self.rules = Rules()
        self._device, self._options = device, options
        self._runs, self._seed, self._tries = runs, seed, tries
        self._first: parser.Nef | None = None
        self._held: list[Case] = []
        self._hangs = False

    def run(self, nef: parser.Nef, result: FormResult) -> FormResult:
        if self._hangs:
            return replace(result, detail="the board no longer answers; reset it")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", KneronWarning)  # of inferred modes: the very question
            try:
                cases = list(self._cases(nef))
            except (*_NO_ANSWER, UnsupportedError) as error:
                if self._first is None:
                    raise
                self._hangs = not self._still_answers(self._first)
                status = "no-answer" if isinstance(error, _NO_ANSWER) else "not-run"
                return replace(result, status=status, detail=" ".join(str(error).split()))
            self._first = self._first or nef
            if survey(nef.models[0]).missing:
                outputs = [case.outputs[0].ravel().tolist() for case in cases]
                return replace(result, status="recorded", outputs=outputs)
            return self._judged(cases, result)

    def _cases(self, nef: parser.Nef) -> Iterator[Case]:
        with Session(nef, None, self._device, device_options=self._options) as board:
            for number in range(self._runs):
                inputs = seeded_inputs(nef.models[0], self._seed, number)
                yield Case(nef.models[0], inputs, board.run_raw(*inputs))

    def _still_answers(self, nef: parser.Nef) -> bool:
        try:
            return bool(list(self._cases(nef)))
        except _NO_ANSWER:
            return False

    def _judged(self, cases: list[Case], result: FormResult) -> FormResult:
        gaps = self._gaps(cases)
        if gaps.any():
            known = [*cases, *self._held]
            models = {case.model.id: case.model for case in known}
            unused = set.intersection(*map(unused_rules, models.values()))
            choices = candidates(cases[0].model.target)
            used = {rule: choices[rule] for rule in choices if rule not in unused}
            rules = RuleSearch(known, used, silent).find(self._tries) if result.needed else None
            if rules is None:
                detail = (
                    f"{np.count_nonzero(gaps)} of {gaps.size} values differ, "
                    f"by {gaps.max()} at most"
                )
                status = "close" if gaps.max() <= _CLOSE else "fails"
                return replace(result, status=status, detail=detail)
            self.rules = rules
        self._held += cases
        return replace(result, status="holds")

    def _gaps(self, cases: list[Case]) -> np.ndarray:
        rules = None if self.rules == Rules() else self.rules
        with closing(Simulator(cases[0].model, rules=rules)) as simulator:
            pairs = [x for c in cases for x in zip(simulator.run(c.inputs), c.outputs, strict=True)]
        return np.concatenate([np.abs(a.astype(np.int64) - b).ravel() for a, b in pairs])
