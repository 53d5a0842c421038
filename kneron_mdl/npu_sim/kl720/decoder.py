"""KL720 commands to steps."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from kneron_mdl.core.errors import FormatError
from kneron_mdl.graph import Add, Conv, Dense, FixedFinish, GlobalSum, Multiplier, Pass
from kneron_mdl.npu_sim.decoder import Decoder, copy_layer, max_pool, pads_of
from kneron_mdl.npu_sim.dram import buffer_range, check_range
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl720 import features, records
from kneron_mdl.npu_sim.kl720.compression import MAX_PLAIN_BYTES, TABLE_BYTES, CodeTable
from kneron_mdl.npu_sim.kl720.nmem import COLUMNS, ROWS, LineView, tensor_entries
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.steps import (
    BY_CHANNEL,
    BY_COLUMN,
    ENTRY,
    RGBA,
    Compute,
    Deferred,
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

    def check(self, command: Command) -> None:
        features.check(self, command)

    def ends_model(self, command: Command, following: Command | None) -> bool:
        code = command.arguments["code"]
        self.unknown(f"the interrupt {code:#x}", code not in (_END, _STOP))
        if code == _END and not self.decoded.missing:
            with self._naming_the_place():
                self._queue.check_used_up()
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

    @contextmanager
    def _naming_the_place(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            raise self.damaged(str(error)) from None

    def _fetch(self, command: Command) -> None:
        if command.arguments["refetch"]:
            self.unknown("a partial refetch", command["GETW2.rptr"] != self._last_fetch[0])
            self._stored_share = 0.0
        else:
            stored = plain = self.weight_range(command["GETW0.sa"], command["GETW1.len"])
            if command["GETW.decompress"]:
                with self._naming_the_place():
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

    def _transfer(self, command: Command) -> Transfer:
        outside, inside, block = features.transfer_registers(command)
        start, line_pitch, plane_pitch, length = (command[f"{outside}{n}"] for n in range(4))
        planes, lines = command[f"{block}0.ch"], command[f"{block}1.line"]
        plane_lines, first_line = command[f"{block}0.line_c"], command[inside]
        view, count = LineView.of(command, command.name), length // ENTRY
        self._check_fit(planes * lines * count)
        name = _BANKS[command.arguments["bank"]]
        bank = self.model.segments[name]
        self.check_alignment(bank.address)
        end = bank.address + bank.size + (self.model.spare_bytes if name == "work" else 0)
        span = (planes - 1) * plane_pitch + (lines - 1) * line_pitch + length
        check_range(range(bank.address, end), bank.address + start, span, self.place)

        def entries() -> tuple[np.ndarray, np.ndarray]:
            plane, line = np.arange(planes)[:, None], np.arange(lines)
            starts = (plane * plane_pitch + line * line_pitch) // ENTRY
            on_chip = view.entries(first_line + plane * plane_lines + line, count)
            return starts[..., None] + np.arange(count), on_chip

        size = planes * lines * length
        return Transfer(command.offset, command.name == "WDMA", bank.address + start, size, entries)

    def _source(
        self, view: LineView, packing: Packing, shape: Shape, line: int, skip: int = 0
    ) -> NmemTensor:
        grid = packing.grid(shape)
        self._check_fit(math.prod(grid))
        entries = Deferred(tensor_entries, (view, grid, line, shape[1] * (1 + skip), 1 + skip))
        return NmemTensor(packing, shape, entries, steps=(1 + skip, view.s))

    def _destination(self, view_name: str, stem: str, packing: Packing, shape: Shape) -> NmemTensor:
        command, view = self.command, LineView.of(self.command, view_name)
        group, lane = divmod(command[f"{stem}0.ch_start"], packing.channels)
        grid = packing.grid((lane + shape[0], *shape[1:]))
        self._check_fit(math.prod(grid))
        group_lines = command[f"{stem}2.line_cg"]
        line = command[f"{stem}1.line"] + group * group_lines
        entries = Deferred(tensor_entries, (view, grid, line, group_lines, 1))
        return NmemTensor(packing, shape, entries, lane, shares_entries=packing.channels > 1)

    def _operands(self, command: Command, mode: int) -> tuple[NmemTensor, ...]:
        view, line = LineView.of(command, "FM"), command["FMAP2.line"]
        shape = (command["FMAP1.ch"], command["FMAP0.row"], command["FMAP0.col"])
        if mode == records.DENSE:
            return (self._source(view, BY_CHANNEL, (shape[0] * _DENSE_ROWS, 1, 1), line),)
        if mode == records.ADD:  # the operands take turns along each line
            views = (replace(view, s=2, offset_s=turn) for turn in (0, 1))
            return tuple(
                replace(self._source(v, BY_CHANNEL, shape, line), steps=(1, 1)) for v in views
            )
        if mode == records.CONV_RGBA:
            return (self._source(view, RGBA, (4, *shape[1:]), line, command["NMEM_FM2.l"]),)
        return (self._source(view, BY_CHANNEL, shape, line, command["NMEM_FM2.l"]),)

    def _conv(self, command: Command) -> Compute | None:
        mode, first = command["CONV.mode"], command["NEXT0.ch_start"]
        count = command["NEXT0.ch_end"] - first + 1
        if count < 1:
            raise self.damaged("its last channel comes before its first")
        operands = self._operands(command, mode)
        finishes = bool(command["CONV.full_ch"])
        with self._naming_the_place():
            rows = self._queue.take(
                mode, count * records.records_per_channel(mode, command["FMAP1.ch"])
            )
        taken = records.by_channel(mode, rows, count)
        headers = np.ascontiguousarray(taken[:, :, 0, :ENTRY]).view(records.HEADER).ravel()
        self._check_headers(headers)
        if self.decoded.missing:
            return None
        copies = mode == records.BYPASS and not command["PCONV.en"]
        finish = FixedFinish.neutral(count) if copies else _finish(command, headers, self.rules)
        layer = _layer(command, operands[0].shape[0], taken, finish)
        if mode == records.BYPASS and command["ZPAD"]:
            layer = replace(as_conv(finish), pads=pads_of(command, "ZPAD."))
        stride = slice(
            None, None, 2 if finishes and command["PCONV.en"] and command["PCONV.trim"] else 1
        )
        step = Compute(
            command.offset,
            "CONV",
            mode,
            operands,
            layer,
            crop=(_crop(command, "row"), _crop(command, "col")),
            resumes=bool(command["CONV.ch_resume"]),
            finishes=finishes,
            keep=(stride, stride),
            first_channel=first,
            weight_bytes=round(rows.size * self._stored_share),
        )
        shape = self.result_shape(step)
        return (
            replace(step, result=self._destination("ST", "NEXT", BY_CHANNEL, shape))
            if finishes
            else step
        )

    def _check_headers(self, headers: np.ndarray) -> None:
        self.unknown("reserved bytes in a weight record", headers["reserved"].any())
        self.unknown("unknown flags in a weight record", (headers["flags"] & 0xE3).any())
        sum_shift, fine_shift = headers["sum_shift"], headers["fine_shift"]
        self.unknown("a sum_shift outside -16 to 16", sum_shift.min() < -16 or sum_shift.max() > 16)
        self.unknown(
            "a fine_shift outside -15 to 15", fine_shift.min() < -15 or fine_shift.max() > 15
        )

    def _pfunc(self, command: Command) -> Compute:
        mode = command["PFUNC.mode"]
        shape = (command["PFMAP1.ch"], command["PFMAP0.row"], command["PFMAP0.col"])
        source = self._source(LineView.of(command, "PI"), BY_CHANNEL, shape, command["PFMAP2.line"])
        step = Compute(command.offset, "PFUNC", mode, (source,), copy_layer(shape[0]))
        packing = BY_COLUMN
        if mode == features.POOL_2X2:
            self._queue.take_pool_records(shape[0])
            step, packing = replace(step, pool=max_pool(2, 2, (0, 0, 0, 0), self.rules)), BY_CHANNEL
        return replace(
            step, result=self._destination("PO", "PNEXT", packing, self.result_shape(step))
        )


def _crop(command: Command, axis: str) -> slice:
    start, count = command[f"FMCROP.{axis}_st"], command[f"FMOUT.{axis}_out"]
    return slice(start, start + count if count else None)


def _finish(command: Command, headers: np.ndarray, rules: Rules) -> FixedFinish:
    def column(name: str) -> np.ndarray:
        return headers[name].astype(np.int32)

    zeros = np.zeros(len(headers), np.int32)
    wide = 16 if command["CONV.pformat"] else 0  # 32-bit sums lose their low half
    finish = FixedFinish(column("sum_shift") + wide, zeros, column("bias"), column("fine_shift"))
    if command["PCONV.relu"]:
        gain, exponent = column("relu") >> 4, column("relu") & 15
        finish = replace(finish, gain=gain)
        if command["RELU.mode"]:
            shift = np.where(exponent == 6, int(rules.slope_exp_6), 24 - exponent).astype(np.int32)
            finish = replace(finish, slope=Multiplier(column("slope"), shift))
        else:
            finish = replace(finish, low=zeros)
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
    if mode in (records.DEPTHWISE, records.SCALE):
        return Conv("", (), (), weights, finish, pads=pads, groups=inputs)
    block = None if mode == records.CONV_RGBA else 16
    return Conv("", (), (), weights[:, :inputs], finish, pads=pads, block_channels=block)


DECODER = Kl720Decoder
