"""KL720 commands to steps."""

import math
from collections.abc import Hashable
from functools import partial
from typing import cast

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.graph import Add, Conv, Dense, FixedFinish, GlobalSum, Multiplier, Pass, Resample
from kneron_mdl.graph.arithmetic import INT16_MAX
from kneron_mdl.npu_sim.decoder import Decoder, Setup, copy_layer, pads_of
from kneron_mdl.npu_sim.dram import buffer_range, check_range
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl720 import features, records, sizes
from kneron_mdl.npu_sim.kl720.compression import MAX_PLAIN_BYTES, TABLE_BYTES, CodeTable
from kneron_mdl.npu_sim.kl720.moves import pooled, resampling
from kneron_mdl.npu_sim.kl720.nmem import COLUMNS, ROWS, LineView, tensor_entries, transfer_entries
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.steps import (
    BY_CHANNEL,
    BY_CHANNEL_15,
    ENTRY,
    RGBA,
    Compute,
    Deferred,
    DramCopy,
    NmemTensor,
    Packing,
    Shape,
    Step,
    Transfer,
    as_conv,
)
from kneron_mdl.parser.model import Model

_END, _STOP = 0x81, 0x20
_BANKS = ("work", "output", "input")
_DENSE_ROWS = 8
_FINISH_REGISTERS = ("CONV", "PCONV", "RELU", "RELU6", "GAP")  # all that `_finish` reads
_CROP_FIELDS = {
    stem: (f"{stem}CROP.row_st", f"{stem}CROP.col_st", f"{stem}OUT.row_out", f"{stem}OUT.col_out")
    for stem in ("FM", "PFM")
}
_ROW_STRIDES = (1, 2, 2, 3, 4)  # by TRIM.hm; compilers differ in what they write for 2
# The registers that change between CONV commands of one setup. Of these, its checks read only the
# number of channels in NEXT0.
_ADDRESSES = r"(NMEM_)?[RW]DMA.*|GETW.*|NMEM_(FM|PS|ST)0|FMAP2|NEXT[01]"
# For a byte of the records' headers: its field, its place in that, its known values, and a note.
_HEADER_BYTES = (
    ("reserved", 0, b"\0", "reserved bytes in a weight record"),
    ("reserved", 1, b"\0", "reserved bytes in a weight record"),
    ("flags", 0, bytes(range(0, 32, 4)), "unknown flags in a weight record"),
    ("sum_shift", 0, np.arange(-16, 17, dtype="i1").tobytes(), "a sum_shift outside -16 to 16"),
    ("fine_shift", 0, np.arange(-15, 16, dtype="i1").tobytes(), "a fine_shift outside -15 to 15"),
)


class Kl720Decoder(Decoder):
    evidence = "spec"
    open_rules = (
        "narrowing", "block_rounding", "slope_rounding", "slope_exp_6", "total_rounding",
        "total_limit", "average_rounding", "store_rounding",
    )  # fmt: skip

    def __init__(self, model: Model, rules: Rules) -> None:
        super().__init__(model, rules)
        buffer_range(model)  # refuses absurd buffers
        self._queue = records.RecordQueue()
        self._table: CodeTable | None = None
        self._last_fetch = (0, np.zeros(0, np.uint8))  # its stored size and its plain bytes
        self._queued = 0
        self._stored_share = 1.0  # of the plain bytes that the latest fetch read from DRAM
        self._first_line = self._first_group = 0  # of the latest CONV without `inc`
        self._copying: tuple[np.ndarray, int] | None = None  # what an RDMA has read for a WDMA
        self._finishes: dict[Hashable, FixedFinish] = {}  # bands and copies have the same again
        self._shared: dict[Setup, Compute] = {}  # a step without its tensors and weights
        self._inputs: dict[Hashable, tuple[NmemTensor, ...]] = {}
        self._results: dict[Hashable, NmemTensor] = {}

    def check(self, command: Command) -> None:
        if command.name == "CONV":
            channels = command["NEXT0.ch_end"] - command["NEXT0.ch_start"]
            key = command.all_but(_ADDRESSES), channels, command.arguments.get("flag")
            self.check_setup(key, features.check)
        else:
            features.check(self, command)

    def ends_model(self, command: Command, following: Command | None) -> bool:
        code = command.arguments["code"]
        self.unknown(f"the interrupt {code:#x}", code not in (_END, _STOP))
        if code == _END and not self.decoded.missing:
            with self.naming_the_place():
                self._queue.check_used_up()
            self.unknown("a copy within DRAM that nothing writes", self._copying is not None)
        return code == _END

    def ends_layer(self, command: Command) -> bool:
        return bool(command.arguments.get("last"))

    def translate(self, command: Command) -> Step | None:
        if command.name == "GETW":
            self._fetch(command)
            return None
        if command.name == "CONV":
            return self._conv(command)
        return self._pfunc(command) if command.name == "PFUNC" else self._transfer(command)

    def _fetch(self, command: Command) -> None:
        if command.arguments["refetch"]:
            self.unknown("a partial refetch", command["GETW2.rptr"] != self._last_fetch[0])
            self._stored_share = 0.0
        else:
            stored = plain = self.weight_range(command["GETW0.sa"], command["GETW1.len"])
            if command["GETW.decompress"]:
                with self.naming_the_place():
                    plain = self._expand(stored, bool(command["GETW.flush"]))
            self._last_fetch = (len(stored), plain)
            self._stored_share = len(stored) / max(len(plain), 1)
        self._queued += self._queue.append(self._last_fetch[1])
        if self._queued > MAX_PLAIN_BYTES:
            raise self.damaged(f"the stream has queued over {MAX_PLAIN_BYTES} bytes of weights")

    def _expand(self, stored: np.ndarray, first: bool) -> np.ndarray:
        if first or self._table is None:
            self._table, stored = CodeTable(stored[:TABLE_BYTES]), stored[TABLE_BYTES:]
        return self._table.expand(stored) if len(stored) else stored

    def _check_fit(self, entries: int) -> None:
        if not 0 < entries <= ROWS * COLUMNS:
            raise self.damaged(f"it uses {entries} entries; on-chip memory has {ROWS * COLUMNS}")

    def _transfer(self, command: Command) -> Transfer | DramCopy | None:
        outside, inside, block = features.transfer_registers(command)
        start, line_pitch, plane_pitch, length = command.read(features.dram_fields(outside))
        planes, lines = command[f"{block}0.ch"], command[f"{block}1.line"]
        plane_lines, first_line = command[f"{block}0.line_c"], command[inside]
        view, count = LineView.of(command, command.name), length // ENTRY
        name = _BANKS[command.arguments["bank"]]
        bank = self.model.segments[name]
        self.check_alignment(bank.address)
        end = bank.address + bank.size + (self.model.spare_bytes if name == "work" else 0)
        span = (planes - 1) * plane_pitch + (lines - 1) * line_pitch + length
        check_range(range(bank.address, end), bank.address + start, span, self.place)
        if command["DMAFT.en"]:
            if not 0 < planes * lines * length <= end - bank.address:
                raise self.damaged(f"it copies {planes * lines * length} bytes within DRAM")
            starts = np.add.outer(np.arange(planes) * plane_pitch, np.arange(lines) * line_pitch)
            return self._copy(command, bank.address + start + starts.ravel(), length)
        self._check_fit(planes * lines * count)

        pitches = plane_pitch, line_pitch, plane_lines
        entries = partial(transfer_entries, view, (planes, lines, count), pitches, first_line)
        size = planes * lines * length
        return Transfer(command.offset, command.name == "WDMA", bank.address + start, size, entries)

    def _copy(self, command: Command, addresses: np.ndarray, length: int) -> DramCopy | None:
        """An RDMA only reads; the WDMA after it writes those bytes."""
        read, self._copying = self._copying, None
        if command.name == "RDMA" and read is None:
            self._copying = addresses, length
        elif (
            command.name == "WDMA" and read and (len(read[0]), read[1]) == (len(addresses), length)
        ):
            return DramCopy(command.offset, read[0], addresses, length)
        else:
            self.unknown("a copy within DRAM whose RDMA and WDMA do not match")
        return None

    def _source(
        self,
        view: LineView,
        packing: Packing,
        shape: Shape,
        line: int,
        skip: int = 0,
        lane: int = 0,
    ) -> NmemTensor:
        grid = packing.grid((lane + shape[0], *shape[1:]))
        self._check_fit(math.prod(grid))
        step = 1 + skip
        entries = Deferred(tensor_entries, (view, grid, line * step, shape[1] * step, step))
        return NmemTensor(
            packing, shape, entries, lane, steps=(step, view.s if packing.span == 1 else 1)
        )

    def _destination(self, stem: str, packing: Packing, shape: Shape, line: int) -> NmemTensor:
        command = self.command
        view = LineView.of(command, "ST" if stem == "NEXT" else "PO")
        lane = command[f"{stem}0.ch_start"] % packing.channels
        grid = packing.grid((lane + shape[0], *shape[1:]))
        self._check_fit(math.prod(grid))
        entries = Deferred(tensor_entries, (view, grid, line, command[f"{stem}2.line_cg"], 1))
        return NmemTensor(packing, shape, entries, lane, shares_entries=packing.channels > 1)

    def _operands(self, command: Command, mode: int) -> tuple[NmemTensor, ...]:
        view, line = LineView.of(command, "FM"), command["FMAP2.line"]
        shape = (command["FMAP1.ch"], command["FMAP0.row"], command["FMAP0.col"])
        packing = BY_CHANNEL_15 if command["CONV.16b"] else BY_CHANNEL
        if mode == records.DENSE:
            return (self._source(view, packing, (shape[0] * _DENSE_ROWS, 1, 1), line),)
        if mode == records.ADD:  # the operands take turns along each line
            views = (view._replace(s=2, offset_s=turn) for turn in (0, 1))
            return tuple(
                self._source(v, packing, shape, line)._replace(steps=(1, 1)) for v in views
            )
        if mode == records.CONV_RGBA:
            packing, shape = RGBA, (4, *shape[1:])
        return (self._source(view, packing, shape, line, command["NMEM_FM2.l"]),)

    def _conv(self, command: Command) -> Compute | None:
        mode, first = command["CONV.mode"], command["NEXT0.ch_start"]
        count = command["NEXT0.ch_end"] - first + 1
        if count < 1:
            raise self.damaged("its last channel comes before its first")
        if not command.arguments["inc"]:
            self._first_line, self._first_group = command["NEXT1.line"], first // 16
        place = self.setup, command["NMEM_FM0"], command["FMAP2"]
        if (operands := self._inputs.get(place)) is None:
            operands = self._inputs[place] = self._operands(command, mode)
        if mode in records.RESIZING:
            record_bytes = self._queue.drop(mode)
            resample = self._resampling(command, operands[0].shape)
            step = Compute(0, "CONV", mode, operands, copy_layer(count), resample=resample)
        else:
            per_channel = records.records_per_channel(mode, command["FMAP1.ch"])
            with self.naming_the_place():
                rows = self._queue.take(mode, count * per_channel)
            taken, record_bytes = records.by_channel(mode, rows, count), rows.size
            if (finish := self._checked_finish(taken[:, :, 0, :ENTRY].tobytes())) is None:
                return None
            if self.setup not in self._shared:
                self._shared[self.setup] = _shared_step(command)
            step = _computing(self._shared[self.setup], command, operands, taken, finish)
        shape = self.setup_result_shape(step)
        return replace(
            step,
            offset=command.offset,
            result=self._result(command, shape, first) if step.finishes else None,
            first_channel=first,
            weight_bytes=round(record_bytes * self._stored_share),
        )

    def _result(self, command: Command, shape: Shape, first: int) -> NmemTensor:
        line = self._first_line + (first // 16 - self._first_group) * command["NEXT2.line_cg"]
        place = self.setup, command["NMEM_ST0"], line, first % 16
        if place not in self._results:
            packing = BY_CHANNEL_15 if command["CONV.oformat"] else BY_CHANNEL
            self._results[place] = self._destination("NEXT", packing, shape, line)
        return self._results[place]

    def _checked_finish(self, headers: bytes) -> FixedFinish | None:
        key = (headers, *self.command.read(_FINISH_REGISTERS))
        if key not in self._finishes:
            self._check_headers(headers)
            if self.decoded.missing:
                return None
            self._finishes[key] = _finish(self.command, headers, self.rules)
        return self._finishes[key]

    def _resampling(self, command: Command, shape: Shape) -> Resample:
        with self.naming_the_place():
            return resampling(command, shape, _crop(command, "FM"))

    def _check_headers(self, headers: bytes) -> None:
        for field, byte, known, note in _HEADER_BYTES:
            values = headers[records.HEADER_OFFSETS[field] + byte :: ENTRY]
            self.unknown(note, values.translate(None, delete=known))

    def _pfunc(self, command: Command) -> Compute:
        mode, read = command["PFUNC.mode"], features.PACKINGS[command["PFUNC.iformat"]]
        written = features.PACKINGS[command["PFUNC.oformat"]]
        shape = (command["PFMAP1.ch"], command["PFMAP0.row"], command["PFMAP0.col"])
        view, lane = LineView.of(command, "PI"), command["PFMAP2.ch_st"] % read.channels
        source = self._source(view, read, shape, command["PFMAP2.line"], lane=lane)
        bits = 8 if written.dtype == "int8" else 15 if written.span == 2 else 16
        layer = copy_layer(shape[0], bits)
        step = Compute(command.offset, "PFUNC", mode, (source,), layer, _crop(command, "PFM"))
        if mode != features.CONVERT:
            self._queue.take_pool_records(shape[0])
            with self.naming_the_place():
                step = pooled(step, command)
        result = self._destination(
            "PNEXT", written, self.result_shape(step), command["PNEXT1.line"]
        )
        return replace(step, result=result)


def _crop(command: Command, stem: str) -> tuple[slice, slice]:
    top, left, rows, columns = command.read(_CROP_FIELDS[stem])
    return slice(top, top + rows if rows else None), slice(
        left, left + columns if columns else None
    )


def _shared_step(command: Command) -> Compute:
    finishes, strides = bool(command["CONV.full_ch"]), (1, 1)
    if finishes and command["PCONV.en"] and command["PCONV.trim"]:
        strides = _ROW_STRIDES[command["TRIM.hm"]], command["TRIM.w"] + 1
    return Compute(
        command.offset,
        "CONV",
        command["CONV.mode"],
        (),
        copy_layer(1),
        crop=_crop(command, "FM"),
        resumes=bool(command["CONV.ch_resume"]),
        finishes=finishes,
        keep=(slice(None, None, strides[0]), slice(None, None, strides[1])),
    )


def _computing(
    step: Compute,
    command: Command,
    operands: tuple[NmemTensor, ...],
    taken: np.ndarray,
    finish: FixedFinish,
) -> Compute:
    """The step with the arithmetic of its records and of the PCONV stages."""
    activation = None
    if finish.global_sum and command["PCONV.relu"]:  # this chip sums first
        steps = {name: getattr(finish, name) for name in ("slope", "low", "high", "gain", "bits")}
        activation = Pass("", (), (), replace(FixedFinish.neutral(len(finish.bias)), **steps))
        finish = replace(finish, slope=None, low=None, high=None, gain=None, bits=16)
    layer = _layer(command, operands[0].shape[0], taken, finish)
    if step.mode == records.BYPASS and command["ZPAD"]:
        layer = replace(as_conv(finish, operands[0].packing.dtype), pads=pads_of(command, "ZPAD."))
    return replace(step, operands=operands, layer=layer, activation=activation)


def _finish(command: Command, header_bytes: bytes, rules: Rules) -> FixedFinish:
    headers = np.frombuffer(header_bytes, records.HEADER)

    def column(name: str) -> np.ndarray:
        return headers[name].astype(np.int32)

    zeros, bits = np.zeros(len(headers), np.int32), 15 if command["CONV.oformat"] else 8
    if command["CONV.mode"] == records.BYPASS and not command["PCONV.en"]:
        return cast(FixedFinish, copy_layer(len(headers), bits).finish)
    wide = 16 if command["CONV.pformat"] else 0  # 32-bit sums lose their low half
    shifts = column("sum_shift") + wide
    finish = FixedFinish(shifts, zeros, column("bias"), column("fine_shift"), bits=bits)
    if command["PCONV.relu"]:
        gain, exponent = column("relu") >> 4, column("relu") & 15
        finish = replace(finish, gain=gain)
        if command["RELU.mode"] in (features.LEAKY, features.PRELU):
            shift = np.where(exponent == 6, int(rules.slope_exp_6), 24 - exponent).astype(np.int32)
            finish = replace(finish, slope=Multiplier(column("slope"), shift))
        else:
            limited = command["RELU.mode"] == features.RELU6
            high = zeros + min(command["RELU6.clamp"], INT16_MAX) if limited else None
            if not limited and bits == 8 and (exponent == sizes.LIMIT_MARK).all():
                high = sizes.SATURATION >> gain
            finish = replace(finish, low=zeros, high=high)
    if command["PCONV.gap"]:
        product = Multiplier(zeros + command["GAP.mul"], column("gap") & 15)
        finish = replace(finish, global_sum=GlobalSum(2 * (column("gap") >> 4), product))
    return finish


def _layer(
    command: Command, inputs: int, taken: np.ndarray, finish: FixedFinish
) -> Conv | Dense | Add | Pass:
    mode = command["CONV.mode"]
    if not records.BODY_ENTRIES[mode]:
        return (Add if mode == records.ADD else Pass)("", (), (), finish)
    weights, pads = records.unpack_weights(mode, taken), pads_of(command, "ZPAD.")
    if mode == records.DENSE:
        parts = np.arange(inputs, dtype=np.int32) // ENTRY % _DENSE_ROWS
        return Dense("", (), (), weights[:, :, 0, 0], finish, parts, _DENSE_ROWS)
    if mode in (records.DEPTHWISE, records.SCALE, *records.GROUPED):
        return Conv("", (), (), weights, finish, pads=pads, groups=len(weights))
    block = None if mode == records.CONV_RGBA else 16
    return Conv("", (), (), weights[:, :inputs], finish, pads=pads, block_channels=block)


DECODER = Kl720Decoder
