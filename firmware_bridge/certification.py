"""Checking a board's arithmetic against the simulator's, with pre-processing bypassed."""

import hashlib
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from firmware_bridge.rule_search import Case, RuleSearch, unused_rules
from firmware_bridge.saved_runs import read_case
from kneron_mdl import __version__, dram_formats, parser
from kneron_mdl._support.files import PathLike
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.npu_sim.program import candidates
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.parser.reader import Source
from kneron_mdl.runtime.devices import is_board
from kneron_mdl.runtime.session import Session

REPORT_VERSION = 1
STYLES = ("noise", "patches", "faint", "extremes")


@dataclass(frozen=True)
class RunRecord:
    """One input. The digests let anyone with the same file repeat the run."""

    model_id: int
    style: str
    input_sha256: str
    board_sha256: str
    values: int
    differing: int  # from the simulator with its own rules
    largest_difference: int


@dataclass(frozen=True)
class Certificate:
    """What the runs showed. It holds no weights and no outputs.

    `verdict` is "equal", "other-rules", "unexplained", or "unstable" for a board that does not
    repeat itself. `undecided` lists the other choices that fit as well when made alone.
    """

    verdict: str
    chip: str
    device: str
    models_crc32: int
    seed: int
    runs: Sequence[RunRecord]
    rules: Rules | None = None
    undecided: Mapping[str, Sequence[str]] = field(default_factory=dict)
    unused: Sequence[str] = ()  # rules that these models never exercise
    simulations: int = 0
    exhausted: bool = False  # no combination of the candidates fits

    def to_json(self) -> dict[str, Any]:
        """The report, as `certify` stores it."""
        report = {"version": REPORT_VERSION, "tool": f"kneron_mdl {__version__}", **asdict(self)}
        if self.rules:
            report["rules"] = {rule: getattr(self.rules, rule) for rule in candidates(self.chip)}
        return report


def certify(
    source: Source,
    device: str = "usb",
    model_id: int | None = None,
    *,
    runs: int = len(STYLES),
    seed: int = 0,
    tries: int = 500,
    device_options: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> Certificate:
    """Run `runs` seeded inputs through each model of the file, or through one.

    `tries` limits the simulations spent on looking for other rules; 0 only compares.
    """
    check_request(device, runs, seed)
    nef = parser.load(source)
    models = nef.models if model_id is None else (nef.model(model_id),)
    # Small inputs first: the search simulates the first case that differs most often.
    models = tuple(sorted(models, key=lambda model: sum(math.prod(t.shape) for t in model.inputs)))
    unused = set.intersection(*map(unused_rules, models))  # also refuses what cannot be simulated
    cases, records, stable = [], [], True
    for model in models:
        with (
            _open_board(nef, model.id, device, device_options) as board,
            Session(nef, model.id) as simulator,
        ):
            for number in range(runs):
                inputs = seeded_inputs(model, seed, number)
                cases.append(Case(model, inputs, board.run_raw(*inputs)))
                style = STYLES[number % len(STYLES)]
                records.append(_record(cases[-1], style, simulator.run_raw(*inputs)))
                progress("run on the board", len(cases), runs * len(models))
            stable &= _digest(board.run_raw(*inputs)) == records[-1].board_sha256

    verdict = _verdict(records) if stable else "unstable"
    kind = device.partition(":")[0]
    compared = Certificate(verdict, nef.target, kind, zlib.crc32(nef.all_models), seed, records)
    return _with_rules(compared, cases, unused, tries, progress) if stable else compared


def _open_board(
    nef: parser.Nef, model_id: int, device: str, options: Mapping[str, Any] | None
) -> Session:
    try:
        return Session(nef, model_id, device, device_options=options)
    except UnsupportedError as error:
        raise UnsupportedError(
            f"{error}; save the raw output on the board, and give it to `certify --saved`"
        ) from error


def check_request(device: str, runs: int, seed: int) -> None:
    """Raise unless inputs can be run as asked."""
    if not is_board(device):
        raise InputError(f"certify needs a board (usb or uart:PORT) or saved outputs, not {device}")
    if runs < 1 or seed < 0:
        raise InputError(f"certify needs at least 1 run and a seed from 0, not {runs} and {seed}")


def certify_saved(
    source: Source,
    saved: Sequence[tuple[PathLike, PathLike]],
    model_id: int | None = None,
    *,
    tries: int = 500,
    progress: Progress = silent,
) -> Certificate:
    """Like `certify`, for a board that we have no link to.

    Each pair names an input and the output that the board gave for it without pre-processing:
    a file with the raw buffer, or the stored integers in a .npy file or a folder of them.
    """
    if not saved:
        raise InputError("certify needs at least one saved input with its output")
    nef = parser.load(source)
    model = nef.model(model_id)
    cases = [read_case(model, *pair) for pair in saved]
    with Session(nef, model.id) as simulator:
        records = [_record(case, "saved", simulator.run_raw(*case.inputs)) for case in cases]
    checksum = zlib.crc32(nef.all_models)
    compared = Certificate(_verdict(records), nef.target, "saved", checksum, 0, records)
    return _with_rules(compared, cases, unused_rules(model), tries, progress)


def _verdict(records: Sequence[RunRecord]) -> str:
    return "unexplained" if any(record.differing for record in records) else "equal"


def _with_rules(
    compared: Certificate, cases: Sequence[Case], unused: set[str], tries: int, progress: Progress
) -> Certificate:
    """The certificate with the rules that give the board's outputs, if they can be found."""
    if not tries:
        return compared
    open_rules, equal = candidates(compared.chip), compared.verdict == "equal"
    choices = {rule: each for rule, each in open_rules.items() if rule not in unused}
    search = RuleSearch(cases, choices, progress)
    rules = Rules() if equal else search.find(tries)
    return replace(
        compared,
        verdict="other-rules" if rules and not equal else compared.verdict,
        rules=rules,
        undecided=search.alternatives(rules) if rules else {},
        unused=[rule for rule in open_rules if rule in unused],
        simulations=search.simulations,
        exhausted=search.exhausted,
    )


def seeded_inputs(model: parser.Model, seed: int, number: int) -> list[np.ndarray]:
    """The same integers on every machine: they come from SHAKE-128, not from numpy."""
    style = STYLES[number % len(STYLES)]
    arrays = []
    for index, tensor in enumerate(model.inputs):
        dtype = np.dtype(dram_formats.stored_dtype(tensor))
        stream = hashlib.shake_128(f"{seed}:{number}:{index}".encode())
        noise = np.frombuffer(stream.digest(math.prod(tensor.shape)), np.int8).reshape(tensor.shape)
        # Wider inputs get the same pattern in their top byte.
        arrays.append(
            _styled(noise, style).astype(dtype) * dtype.type(256 if dtype.itemsize == 2 else 1)
        )
    return arrays


def _styled(noise: np.ndarray, style: str) -> np.ndarray:
    if style == "noise":
        return noise
    if style == "faint":
        return noise >> 4
    rows, columns = (np.arange(length) // 8 * 8 for length in noise.shape[-2:])
    patches = noise[..., rows, :][..., columns]
    return (patches >> 1) + (noise >> 4) if style == "patches" else np.where(patches < 0, -128, 127)


def _record(case: Case, style: str, expected: Sequence[np.ndarray]) -> RunRecord:
    pairs = zip(case.outputs, expected, strict=True)
    gaps = np.concatenate([np.abs(a.astype(np.int64) - b).reshape(-1) for a, b in pairs])
    return RunRecord(
        case.model.id,
        style,
        _digest(case.inputs),
        _digest(case.outputs),
        gaps.size,
        int(np.count_nonzero(gaps)),
        int(gaps.max()),
    )


def _digest(arrays: Sequence[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
