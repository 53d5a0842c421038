"""The KL520's four kinds of work as register writes and commands, in the vendor's order."""

from dataclasses import dataclass
from itertools import product

from kneron_mdl._support.alignment import round_up
from kneron_mdl.compiler.planning.ops import Rows
from kneron_mdl.compiler.targets.finishes import has_activation
from kneron_mdl.compiler.targets.kl520.finishes import AVERAGE_SHIFT, clamp_of
from kneron_mdl.compiler.targets.kl520.geometry import BANK_COLUMNS, ENTRY_BYTES, View
from kneron_mdl.compiler.targets.kl520.ops import KL520Op
from kneron_mdl.graph import Conv, FixedFinish
from kneron_mdl.graph.layers import Pads
from kneron_mdl.npu_sim.isa import StreamBuilder
from kneron_mdl.npu_sim.kl520.records import ADD, CONV1, CONV3, CONV_RGBA, DENSE, PASS8, PASS16

Registers = dict[str, dict[str, int]]

_INTERRUPT = 0x81
_WORK_SET, _INPUT_SET = 0, 2
_CHANNEL_MULTIPLE = {CONV3: 8, CONV1: 64, CONV_RGBA: 4}
_RELU, _LEAKY, _PARAMETRIC, _RELU6 = range(4)
_GLOBAL_POOL = 3


@dataclass(frozen=True)
class Band:
    """One run of an operation."""

    op: KL520Op
    input_rows: int
    rows: Rows
    bank: int  # holds the input; in an add, the operand that the result replaces
    group: int  # output channels at a time, if the kernel takes several passes

    @property
    def result_bank(self) -> int:
        return self.bank if self.op.mode == ADD else other_bank(self.bank)


def other_bank(bank: int) -> int:
    return 3 - bank


class Stream:
    """Writes every register before each command, like the streams that have run on boards."""

    def __init__(self) -> None:
        self._builder = StreamBuilder("KL520")
        self._has_fetched = False

    def load(self, address: int, pitch: int, view: View, bank: int, from_input: bool) -> None:
        """The address of a row of the model's input counts from the start of that."""
        number = _INPUT_SET if from_input else _WORK_SET
        self._set(
            {
                f"RDMA{number}_SRC0": {"sa": address},
                f"RDMA{number}_SRC1": {"pitch": pitch},
                f"RDMA{number}_SRC2": {"len": view.line_bytes},
                f"RDMA{number}_DST": {},
                f"RDMA{number}_BLK": {"line": view.lines - 1},
                **_view("RDMA", view, bank),
            }
        )
        self._builder.command("RDMA", bank=number)

    def store(self, address: int, pitch: int, view: View, bank: int) -> None:
        self._set(
            {
                "WDMA0_SRC": {},
                "WDMA0_DST0": {"da": address},
                "WDMA0_DST1": {"pitch": pitch},
                "WDMA0_DST2": {"len": view.line_bytes},
                "WDMA0_BLK": {"line": view.lines - 1},
                **_view("WDMA", view, bank),
            }
        )
        self._builder.command("WDMA")

    def fetch(self, address: int, size: int) -> None:
        if self._has_fetched:
            self._builder.sync()
        self._has_fetched = True
        ring = {"sa": 0, "ea": 0x1FF, "restart": 1}
        self._set({"LWT": {}, "GETW0": {"sa": address}, "GETW1": {"len": size}, "NMEM_WT": ring})
        self._builder.command("GETW")

    def compute(self, band: Band) -> None:
        """Between the passes of a large kernel, only the registers that change are written."""
        written: Registers = {}
        for registers in _commands(band):
            self._set({name: new for name, new in registers.items() if written.get(name) != new})
            written |= registers
            self._builder.command("CONV")

    def interrupt(self, wait: bool) -> None:
        """End the model, or `wait` for the CPU to run a knot."""
        self._builder.sync()
        self._builder.command("INTR", code=_INTERRUPT)
        if wait:
            self._builder.sync(wfc=1)

    def to_bytes(self) -> bytes:
        return self._builder.to_bytes()

    def _set(self, registers: Registers) -> None:
        for name, fields in registers.items():
            self._builder.set(name, **fields)


def _view(name: str, view: View, bank: int, column: int = 0) -> Registers:
    return {
        f"NMEM_{name}0": {"config": bank, "offset_x": column},
        f"NMEM_{name}1": {"w": view.width, "h": view.lines},
        f"NMEM_{name}2": {"l": view.strips},
    }


def _commands(band: Band) -> list[Registers]:
    """The registers of each CONV command of a band."""
    op, channels = band.op, band.op.output.shape[0]
    stages = _stages(band)
    if not op.in_passes:
        pads = op.band_pads(band.rows) if isinstance(op.layer, Conv) else (0, 0, 0, 0)
        flags = {"full_ch": 1, "ch_resume": int(op.mode == ADD)}
        return [
            _operands(band, 0, channels)
            | {"TRIM0": {}}
            | _sums(op, pads, flags)
            | _trim(op)
            | stages
        ]
    top, left, bottom, right = op.band_pads(band.rows)
    above, before = 3 * (op.passes[0] - 1), 3 * (op.passes[1] - 1)
    limits = {
        "hc": above + band.input_rows + top + bottom - op.kernel[0] + 1,
        "wc": before + op.inputs[0].shape[2] + left + right - op.kernel[1] + 1,
    }
    unfinished: Registers = {"STORE": {}, "PCONV": {}}
    commands = []
    for first in range(0, channels, band.group):
        operands = _operands(band, first, min(band.group, channels - first))
        for y, x in product(range(0, above + 1, 3), range(0, before + 1, 3)):
            last = (y, x) == (above, before)
            pads = (top + above - y, left + before - x, bottom + y, right + x)
            flags = {"ps_och": 1, "ch_resume": int(y + x > 0), "full_ch": int(last)}
            registers = operands | {"TRIM0": limits if last else {}} | _sums(op, pads, flags)
            commands.append(registers | _trim(op) | (stages if last else unfinished))
    return commands


def _operands(band: Band, first: int, count: int) -> Registers:
    """Where the tensors are and how large, for `count` output channels from `first`."""
    op, made = band.op, band.rows[1] - band.rows[0]
    source, (channels, _, columns) = op.input_view(band.input_rows), op.inputs[0].shape
    size = {"row": band.input_rows, "col": columns}
    channels = round_up(channels, _CHANNEL_MULTIPLE.get(op.mode, 1))
    if op.mode in (PASS8, PASS16):
        views = _view("PS", source, band.bank)
    elif scratch := op.scratch(band.input_rows, band.rows, count if op.in_passes else 1):
        views = _view("FM", source, band.bank)
        views |= _view("PS", scratch, band.result_bank, BANK_COLUMNS - scratch.columns)
    elif op.mode == DENSE:
        views = _view("FM", source, band.bank) | _view("PS", View(0, 0, 0), 0)
        size, channels = {"row": source.lines, "col": ENTRY_BYTES * source.width}, 1
    else:
        views = _view("FM", source, band.bank) | _view("PS", source, other_bank(band.bank))
    return views | {
        **_view("ST", op.output.layout.compute_view(made), band.result_bank),
        "FMAP0": size,
        "FMAP1": {"ch": channels},
        "NEXT0": {"ch_start": first, "ch_end": first + count - 1},
        "NEXT1": {"format": op.output.layout.format, "ch_total": op.output.shape[0]},
        "NEXT2": {"line": first * made},
    }


def _sums(op: KL520Op, pads: Pads, flags: dict[str, int]) -> Registers:
    mode = {
        "mode": op.mode,
        "en": int(op.mode not in (PASS8, PASS16)),
        "pformat": 2 if op.mode in (ADD, PASS8) else 1,
    }
    return {"ZPAD": dict(zip("tlbr", pads, strict=True)), "CONV": mode | flags}


def _trim(op: KL520Op) -> Registers:
    strides = op.layer.strides if isinstance(op.layer, Conv) else (1, 1)
    origin = {"ho": 3 * (op.passes[0] - 1), "wo": 3 * (op.passes[1] - 1)}
    return {"TRIM": {"hm": strides[0] - 1, "w": strides[1] - 1, **origin}}


def _stages(band: Band) -> Registers:
    """What happens to the finished sums."""
    op, finish = band.op, band.op.finish
    settings: Registers = {}
    if finish and finish.scale:
        settings["BN"] = {"mode": 1}
    if finish and has_activation(finish):
        settings |= _activation(finish)
    if op.pool:
        pads = op.band_pads(band.rows) if op.pool is op.layer else (0, 0, 0, 0)
        settings["POOL"] = {f"zpad_{side}": pad for side, pad in zip("tlbr", pads, strict=True)}
        settings["POOL"] |= {"size": op.pool.kernel[0] - 2, "stride": op.pool.strides[0] - 1}
    if finish and finish.global_sum:
        average = finish.global_sum.multiplier
        settings["POOL"] = {"mode": _GLOBAL_POOL}
        settings["GAP"] = {
            "mul": int(average.factor[0]),
            "shift": AVERAGE_SHIFT - int(average.shift[0]),
        }
    bn, relu, pool = (int(name in settings) for name in ("BN", "RELU", "POOL"))
    order = 0 if bn else 2 if relu else 4 if pool else 0
    enabled = {
        "en": int(op.layer is not None),
        "bn": bn,
        "relu": relu,
        "pool": pool,
        "order": order,
    }
    return {"STORE": {"en": 1}, "PCONV": enabled, **settings}


def _activation(finish: FixedFinish) -> Registers:
    if finish.slope:
        equal = (finish.slope.factor == finish.slope.factor[0]).all()
        return {"RELU": {"mode": _LEAKY if equal else _PARAMETRIC}}
    clamp = clamp_of(finish)
    if clamp is None:
        return {"RELU": {"mode": _RELU}}
    return {"RELU": {"mode": _RELU6}, "RELU6": {"clamp": clamp}}
