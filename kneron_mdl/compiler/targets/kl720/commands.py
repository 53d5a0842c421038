"""The KL720's work as register writes and commands, in steps between SYNCs."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kneron_mdl.compiler.planning.ops import Rows
from kneron_mdl.compiler.targets.finishes import has_activation, has_neutral_sums
from kneron_mdl.compiler.targets.kl720.geometry import FoldedView, Layout, Span, span
from kneron_mdl.compiler.targets.kl720.ops import Run, Task
from kneron_mdl.core.chips import KL720
from kneron_mdl.graph import MaxPool
from kneron_mdl.npu_sim.isa import instruction_set
from kneron_mdl.npu_sim.kl720 import records, sizes
from kneron_mdl.npu_sim.kl720.features import CONVERT
from kneron_mdl.npu_sim.kl720.sizes import GROUP
from kneron_mdl.npu_sim.steps import ENTRY

Registers = dict[str, dict[str, int]]

WORK, OUTPUT, INPUT = range(3)  # the banks of the transfers
_WDMA_QUEUE, _CONV_QUEUE, _PFUNC_QUEUE, _GETW_QUEUE = range(1, 5)
_RESET = 7  # of a SYNC
_END = 0x81
_PFUNC_ZEROS = ("PIROW", "PFMAP2", "PFMCROP", "PZPAD", "NZPAD", "PNEXT1")
_LOWEST = 0x8080  # a pool's padding: the units are unknown, and this gives -128 in any of them


class Band(NamedTuple):
    """Rows of a tensor on the chip."""

    layout: Layout
    rows: Rows
    x: int  # its first column of the memory

    @property
    def height(self) -> int:
        """Its count of rows."""
        return self.rows[1] - self.rows[0]


class Transfer(NamedTuple):
    """Where a band is in DRAM."""

    bank: int
    offset: int
    line_pitch: int
    plane_pitch: int


class Stream:
    """Leaves out the writes that change nothing, as the vendor's newest known compiler does."""

    def __init__(self) -> None:
        self._isa = instruction_set(KL720.name)
        self._words: list[int] = []
        self._fields: Registers = {}
        self._halves: dict[int, int] = {}
        self._set({"MACRO": {"sd": 1}}, _CONV_QUEUE)
        self._words.append(self._isa.encode_command("SYNC", {}))
        self._opener = (len(self._words) - 1, 0)  # the word and the bit of the step's SYNC
        self._last_unit = ""
        self._fetch_at = len(self._words)

    def load(self, band: Band, transfer: Transfer) -> None:
        """Load a band before the step's layer."""
        unit = f"RDMA{transfer.bank}"
        registers = _transfer(f"{unit}_SRC", "sa", f"{unit}_DST", band, transfer) | _view(
            "RDMA", band
        )
        self._command("RDMA", registers, _CONV_QUEUE, bank=transfer.bank)

    def compute(self, commands: Sequence[Registers]) -> None:
        """The commands of the step's layer."""
        for number, registers in enumerate(commands):
            last = number == len(commands) - 1
            self._command("CONV", registers, _CONV_QUEUE, inc=int(number > 0), last=int(last))

    def pfunc(self, source: Band, result: Band, pool: MaxPool | None, is_padded: bool) -> None:
        """Pool the layer's result, or else convert it to 16W1C8B.

        `is_padded` is about the whole layer, whose bands all name one value for the padding.
        """
        channels = GROUP * source.layout.planes if pool else source.layout.channels
        size = (source.height, source.layout.columns)
        registers: Registers = {name: {} for name in _PFUNC_ZEROS} | {
            **(
                _pool(pool, is_padded)
                if pool
                else {"PFUNC": {"mode": CONVERT, "oformat": sizes.BY_COLUMN}}
            ),
            "PFMAP0": {"row": size[0], "col": size[1]},
            "PFMAP1": {"ch": channels},
            "PFMOUT": {"row_out": size[0], "col_out": size[1]},
            "PNEXT0": {"ch_end": channels - 1},
            "PNEXT2": {"line_cg": result.height},
            **_view("PI", source),
            **_view("PO", result),
        }
        self._follow("PFUNC", registers, _PFUNC_QUEUE, last=1)

    def store(self, band: Band, transfer: Transfer) -> None:
        """Store the result of the command before. `back` waits until it is in DRAM."""
        unit = f"WDMA{transfer.bank}"
        registers = _transfer(f"{unit}_DST", "da", f"{unit}_SRC", band, transfer) | _view(
            "WDMA", band
        )
        self._follow("WDMA", registers, _WDMA_QUEUE, bank=transfer.bank, back=1)

    def end_step(self) -> None:
        """Put a SYNC in place of the NOP beside the latest command."""
        self._sync(abcd=1)
        self._opener = (len(self._words) - 1, 16)

    def end_fetch(self, address: int, size: int) -> None:
        """Fetch these weights before the steps since the last barrier, and put one after them."""
        self._sync()
        steps = self._words[self._fetch_at :]
        del self._words[self._fetch_at :]
        flush = int("GETW" not in self._fields)
        fetch = {"GETW0": {"sa": address}, "GETW1": {"len": size}, "GETW": {"flush": flush}}
        self._command("GETW", fetch, _GETW_QUEUE)
        self._words += steps
        self._opener, self._fetch_at = (len(self._words) - 1, 16), len(self._words)

    def finished(self) -> bytes:
        """The whole stream, once its last fetch has ended."""
        words = [*self._words, self._isa.encode_command("INTR", {"code": _END})]
        return struct.pack(f"<{len(words)}I", *words)

    def _sync(self, **kind: int) -> None:
        self._words[-1] = self._words[-1] & 0xFFFF | self._isa.encode_command("SYNC", kind) << 16

    def _follow(self, name: str, registers: Registers, queue: int, **arguments: int) -> None:
        word, shift = self._opener
        self._words[word] |= self._isa.encode_command("SYNC", {"reset": _RESET}) << shift
        self._command(name, registers, queue, **arguments, **{f"after_{self._last_unit}": 1})

    def _command(self, name: str, registers: Registers, queue: int, **arguments: int) -> None:
        self._set(registers, queue)
        low = self._isa.encode_command(name, {"queue": queue, **arguments})
        self._words.append(low | self._isa.encode_command("NOP", {"queue": queue}) << 16)
        self._last_unit = name.lower()

    def _set(self, registers: Registers, queue: int) -> None:
        for name, fields in registers.items():
            if self._fields.get(name) == fields:
                continue
            self._fields[name] = fields
            number, layout = self._isa.register(name)
            bits = layout.pack(fields)
            for half, shift in ((2 * number, 0), (2 * number + 1, 16)):
                value = bits >> shift & 0xFFFF
                if layout.mask >> shift & 0xFFFF and self._halves.get(half) != value:
                    self._halves[half] = value
                    self._words.append(self._isa.encode_write(half, value, {"queue": queue}))


def _pool(pool: MaxPool, is_padded: bool) -> Registers:
    mode, window = sizes.POOL_MODES[pool.kernel[0], pool.strides[0]]
    return {
        "PFUNC": {"mode": mode},
        "POOL": {"mode": window},
        "PZPAD": dict(zip("tlbr", pool.pads, strict=True)),
        "NZPAD": {"v": _LOWEST} if is_padded and not pool.zero_padding else {},
    }


def _view(name: str, band: Band, step: int = 1, turn: int = 0) -> Registers:
    return _area(name, band.layout.view(band.height), band.x, step, turn)


def _area(name: str, view: FoldedView, x: int, step: int = 1, turn: int = 0) -> Registers:
    return {
        f"NMEM_{name}0": {"offset_x": x},
        f"NMEM_{name}1": {"h": view.lines, "w": view.width},
        f"NMEM_{name}2": {"s": step, "offset_s": turn},
    }


def _transfer(outside: str, address: str, inside: str, band: Band, transfer: Transfer) -> Registers:
    unit = inside.partition("_")[0]
    return {
        f"{outside}0": {address: transfer.offset},
        f"{outside}1": {"pitch_l": transfer.line_pitch},
        f"{outside}2": {"pitch_c": transfer.plane_pitch},
        f"{outside}3": {"len": ENTRY * band.layout.entries},
        inside: {},
        f"{unit}_BLK0": {"ch": band.layout.planes, "line_c": band.height},
        f"{unit}_BLK1": {"line": band.height},
    }


def spans(task: Task, source: Band, made: Rows) -> dict[tuple[int, int], tuple[Span, Span]]:
    """What each pass reads for these rows of the result. A pass over padding alone is left out."""
    if task.skips:
        first = made[0] - source.rows[0] // 2
        return {(0, 0): (Span(0, first, made[1] - made[0], 0), Span(0, 0, task.size[1], 0))}
    border = 2 * (task.mode in sizes.WINDOWED)
    rows, columns = task.sums(0, made), task.sums(1, (0, task.size[1]))
    found = {
        (y, x): (
            span(rows.start + y, len(rows) + border, source.rows),
            span(columns.start + x, len(columns) + border, (0, task.shape[2])),
        )
        for y, x in task.passes
    }
    return {start: both for start, both in found.items() if min(each.length for each in both) > 0}


def conv_commands(
    task: Task, source: Band, made: Rows, result: Band, sums_x: int, interleaves: bool = False
) -> Iterator[Registers]:
    """The registers of each CONV command of a task, for these rows of its result."""
    step = 1 + task.skips
    size = {"row": source.height // step, "col": task.shape[2] // step}
    dense = task.mode == records.DENSE
    common: Registers = {name: {} for name in ("IROW", "NZPAD", "NEXT1")} | {
        "FMAP0": {"row": sizes.DENSE_ROWS, "col": 1} if dense else size,
        "NEXT2": {"line_cg": result.height},
        **_view("FM", source),
        "NMEM_FM2": {"s": step, "l": task.skips},
        **_view("ST", result, result.layout.turns if interleaves else 1, task.turn),
    }
    if scratch := task.partial_sums(made):
        common |= _area("PS", scratch, sums_x)
    crops = [_crop(*both, size) for both in spans(task, source, made).values()]
    strided = int(task.stride == 2)
    mode = {
        "mode": task.mode,
        "hstride2": strided,
        "vstride2": strided,
        "pformat": dense,
        "acc": dense,
    }
    stages, unfinished = _stages(task), {"PCONV": dict[str, int]()}
    for run in _command_runs(task, in_passes=len(crops) > 1):
        several = sizes.has_partial_sums(task.mode, len(run.inputs), len(crops) > 1)
        channels = {
            "FMAP1": {"ch": len(run.inputs) // (sizes.DENSE_ROWS if dense else 1)},
            "FMAP2": {"line": (task.first_group + run.inputs.start // GROUP) * size["row"]},
            "NEXT0": {"ch_start": run.outputs.start, "ch_end": run.outputs.stop - 1},
        }
        for number, crop in enumerate(crops):
            last = number == len(crops) - 1
            flags = {"ch_resume": number > 0, "full_ch": last, "sp": several and not scratch}
            yield (
                common | channels | crop | {"CONV": mode | flags} | (stages if last else unfinished)
            )
            common = {}


def _command_runs(task: Task, in_passes: bool) -> Iterator[Run]:
    """Partial sums between passes are kept for one batch of channels only."""
    for run in task.runs:
        batch = sizes.BATCHES[task.mode] if in_passes else len(run.outputs)
        for start in range(0, len(run.outputs), batch):
            outputs = run.outputs[start : start + batch]
            yield Run(outputs, outputs if task.mode in sizes.CHANNELWISE else run.inputs)


def _crop(rows: Span, columns: Span, size: dict[str, int]) -> Registers:
    whole = (rows.length, columns.length) == (size["row"], size["col"])
    return {
        "FMCROP": {"row_st": rows.start, "col_st": columns.start},
        "FMOUT": {} if whole else {"row_out": rows.length, "col_out": columns.length},
        "ZPAD": {"t": rows.before, "b": rows.after, "l": columns.before, "r": columns.after},
    }


def _stages(task: Task) -> Registers:
    """What happens to the finished sums."""
    finish, settings = task.finish, {}
    if task.stride > 1 and not task.skips:
        settings["TRIM"] = {"w": task.stride - 1, "hm": 1 if task.stride == 2 else task.stride}
    if finish.global_sum:
        settings["GAP"] = {"col_acc": 1, "mul": int(finish.global_sum.multiplier.factor[0])}
    if has_activation(finish):
        settings["RELU"] = {"mode": int(finish.slope is not None)}
    if task.mode == records.BYPASS and not settings and has_neutral_sums(finish):
        return {"PCONV": {}}
    return {"PCONV": {"en": 1, **{name.lower(): 1 for name in settings}}, **settings}
