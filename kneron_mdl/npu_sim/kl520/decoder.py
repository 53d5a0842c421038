"""KL520 commands to steps."""

from collections.abc import Hashable

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.graph import Add, Conv, Dense, FixedFinish, GlobalSum, Multiplier, Pass
from kneron_mdl.graph.arithmetic import INT16_MAX, INT16_MIN
from kneron_mdl.npu_sim.decoder import Decoder, Setup, max_pool, pads_of
from kneron_mdl.npu_sim.dram import buffer_range, check_range
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl520 import features, records
from kneron_mdl.npu_sim.kl520.nmem import (
    PACKINGS,
    BankView,
    down_the_columns,
    line_count,
    tensor_entries,
)
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.steps import (
    BY_CHANNEL,
    BY_COLUMN,
    BY_COLUMN_16,
    BY_EIGHT,
    ENTRY,
    RGBA,
    Compute,
    Deferred,
    NmemTensor,
    Packing,
    Shape,
    Step,
    Transfer,
    consecutive,
)
from kneron_mdl.parser.model import Model

_END_OR_STOP = 0x81
_RELU, _RELU6 = 0, 3
# All that `_check_headers` and `_finish` read.
_FINISH_REGISTERS = ("CONV", "PCONV", "POOL", "RELU", "RELU6", "GAP", "NEXT1.format")
# The registers that change between CONV commands of one setup. Of these, its checks read only the
# number of channels in NEXT0.
_ADDRESSES = r"(NMEM_)?[RW]DMA.*|GETW.*|NEXT[02]"
_READS = {
    records.CONV3: (BY_EIGHT, ["FM"]),
    records.CONV1: (BY_CHANNEL, ["FM"]),
    records.DEPTHWISE: (BY_COLUMN, ["FM"]),
    records.CONV_RGBA: (RGBA, ["FM"]),
    records.ADD: (BY_COLUMN, ["FM", "PS"]),
    records.PASS8: (BY_COLUMN, ["PS"]),
    records.PASS16: (BY_COLUMN_16, ["PS"]),
}


class Kl520Decoder(Decoder):
    evidence = "board"
    open_rules = (
        "narrowing", "block_rounding", "scale_rounding", "slope_rounding",
        "average_rounding", "store_rounding", "pool_padding",
    )  # fmt: skip

    def __init__(self, model: Model, rules: Rules) -> None:
        super().__init__(model, rules)
        self._buffers = buffer_range(model)
        self._queue = np.zeros(0, np.uint8)
        self._replayed = False
        self._finishes: dict[Hashable, FixedFinish] = {}  # each band has the same again
        self._inputs: dict[Setup, tuple[NmemTensor, ...]] = {}

    def check(self, command: Command) -> None:
        if command.name == "CONV":
            channels = command["NEXT0.ch_end"] - command["NEXT0.ch_start"]
            self.check_setup((command.all_but(_ADDRESSES), channels), features.check)
        else:
            features.check(self, command)

    def ends_model(self, command: Command, following: Command | None) -> bool:
        code = command.arguments["code"]
        self.unknown(f"the interrupt {code:#x}", code != _END_OR_STOP)
        return not (following and following.name == "SYNC" and following.arguments["wfc"])

    def ends_layer(self, command: Command) -> bool:
        return command.name == "CONV" and bool(command["CONV.full_ch"])

    def translate(self, command: Command) -> Step | None:
        if command.name == "GETW":
            start = command["GETW0.sa"] - self.model.segments["weights"].address
            self._queue = self.weight_range(start, command["GETW1.len"])
            self._replayed = bool(command.arguments["refetch"])
            return None
        return self._compute(command) if command.name == "CONV" else self._transfer(command)

    def _view(self, name: str, lines: int, entries: int) -> BankView:
        view = BankView.of(self.command, name)
        if problem := view.problem(name, lines, entries):
            raise self.damaged(problem)
        return view

    def _transfer(self, command: Command) -> Transfer:
        address, pitch, length, rows = features.transfer_fields(command)
        count = length // ENTRY
        view = self._view(command.name, rows, count)
        if command.arguments["bank"] == 2:
            address += self.model.segments["input"].address
        self.check_alignment(address)
        check_range(self._buffers, address, (rows - 1) * pitch + length, self.place)

        def entries() -> tuple[np.ndarray, np.ndarray]:
            lines = np.arange(rows)
            return consecutive(lines * (pitch // ENTRY), count), view.entries(lines, count)

        return Transfer(command.offset, command.name == "WDMA", address, rows * length, entries)

    def _placement(self, name: str, packing: Packing, shape: Shape, line: int = 0) -> NmemTensor:
        view = self._view(name, line + line_count(packing, shape), packing.grid(shape)[2])
        return NmemTensor(packing, shape, Deferred(tensor_entries, (view, packing, shape, line)))

    def _operands(self, command: Command, mode: int) -> tuple[NmemTensor, ...]:
        rows, columns = command["FMAP0.row"], command["FMAP0.col"]
        if mode != records.DENSE:
            packing, views = _READS[mode]
            shape = (command["FMAP1.ch"], rows, columns)
            return tuple(self._placement(name, packing, shape) for name in views)
        view = self._view("FM", rows, columns // ENTRY)
        entries = Deferred(down_the_columns, (view, rows, columns // ENTRY))
        return (NmemTensor(BY_CHANNEL, (rows * columns, 1, 1), entries),)

    def _compute(self, command: Command) -> Compute | None:
        mode, first = command["CONV.mode"], command["NEXT0.ch_start"]
        count = command["NEXT0.ch_end"] - first + 1
        if count < 1:
            raise self.damaged("its last channel comes before its first")
        if (operands := self._inputs.get(self.setup)) is None:
            operands = self._inputs[self.setup] = self._operands(command, mode)
        if command["CONV.en"] or command["PCONV.en"]:
            inputs = 1 if mode == records.DEPTHWISE else operands[0].shape[0]
            taken = self._take_records(mode, count, inputs)
            finish = self._checked_finish(taken[:, :ENTRY].tobytes(), mode, inputs)
            if finish is None:
                return None
            bodies, fetched = taken[:, ENTRY:], 0 if self._replayed else taken.size
        else:
            finish, bodies, fetched = FixedFinish.neutral(count), np.zeros((count, 0), np.uint8), 0
        if command["NEXT1.format"] == 0:
            finish = replace(finish, bits=16)
        layer = _layer(command, operands[0].shape[0], bodies, finish)
        step = Compute(
            command.offset,
            "CONV",
            mode,
            operands,
            layer,
            resumes=isinstance(layer, Conv) and bool(command["CONV.ch_resume"]),
            finishes=bool(command["CONV.full_ch"]),
            first_channel=first,
            weight_bytes=fetched,
        )
        if step.finishes:
            step = self._with_trim_and_pool(step, command)
        shape = self.setup_result_shape(step)
        if not command["STORE.en"]:
            return step
        packing = PACKINGS[command["NEXT1.format"]]
        return replace(step, result=self._placement("ST", packing, shape, command["NEXT2.line"]))

    def _with_trim_and_pool(self, step: Compute, command: Command) -> Compute:
        rows = slice(
            command["TRIM.ho"], command["TRIM0.hc"] or None, 2 if command["TRIM.hm"] else 1
        )
        columns = slice(command["TRIM.wo"], command["TRIM0.wc"] or None, 1 + command["TRIM.w"])
        pool = None
        if _stage(command, "pool") and command["POOL.mode"] == features.MAX_POOL:
            size, stride = 2 + command["POOL.size"], 1 + command["POOL.stride"]
            pool = max_pool(size, stride, pads_of(command, "POOL.zpad_"), self.rules)
        return replace(step, keep=(rows, columns), pool=pool)

    def _take_records(self, mode: int, count: int, inputs: int) -> np.ndarray:
        size = count * records.record_size(mode, inputs)
        if size > len(self._queue):
            raise self.damaged(
                f"it needs {size} bytes of weights, but {len(self._queue)} are queued"
            )
        taken, self._queue = self._queue[:size], self._queue[size:]
        return taken.reshape(count, -1)

    def _checked_finish(self, header_bytes: bytes, mode: int, inputs: int) -> FixedFinish | None:
        key = (header_bytes, inputs, *self.command.read(_FINISH_REGISTERS))
        if key not in self._finishes:
            headers = np.frombuffer(header_bytes, records.HEADER)
            self._check_headers(headers, mode, inputs)
            if self.decoded.missing:
                return None
            self._finishes[key] = _finish(self.command, headers)
        self.unconfirmed(
            "sum_code 7", records.SUM_SHIFTS[7] in self._finishes[key].sum_shift.tolist()
        )
        return self._finishes[key]

    def _check_headers(self, headers: np.ndarray, mode: int, inputs: int) -> None:
        blocks = records.block_count(mode, inputs)
        if (headers["marker"] != 0xFFFF).any() or (headers["kind"] != blocks << 5 | mode).any():
            raise self.damaged(
                f"the queued weights are not records of mode {mode}, {blocks} blocks"
            )
        spare = headers["sum"] & 0x88 | headers["bn_code"] & 0xF8 | headers["relu"] & 0xFFCF
        self.unknown("reserved bits in a weight record", spare.any())
        self.unknown("a batch-norm offset", headers["bn_offset"].any())
        self.unknown("sum_code 0", not (headers["sum"] & 7).all())
        if mode not in records.BLOCKS:
            changed = (headers["sum"] != 2).any() or headers["bias"].any()
            self.unknown(f"a shift or bias in mode {mode}", changed)
        if _stage(self.command, "bn"):
            self.unknown("bn_code 3 to 5", not _BN_SHIFTS[headers["bn_code"] & 7].all())
        if self.command["CONV.full_ch"] and not _stage(self.command, "relu"):
            self.unknown("relu_gain without an activation", headers["relu"].any())


_SUM_SHIFTS = np.array([records.SUM_SHIFTS.get(code, 0) for code in range(8)], np.int32)
_BN_SHIFTS = np.array([records.BN_SHIFTS.get(code, 0) for code in range(8)], np.int32)


def _stage(command: Command, name: str) -> bool:
    return bool(command["PCONV.en"] and command[f"PCONV.{name}"])


def _finish(command: Command, headers: np.ndarray) -> FixedFinish:
    def column(name: str) -> np.ndarray:
        return headers[name].astype(np.int32)

    def every(value: int) -> np.ndarray:
        return np.full(len(headers), value, np.int32)

    finish = FixedFinish(
        _SUM_SHIFTS[column("sum") & 7], column("sum") >> 4, column("bias"), every(0)
    )
    sums_all = _stage(command, "pool") and command["POOL.mode"] == features.GLOBAL_POOL
    if _stage(command, "bn"):
        finish = replace(
            finish, scale=Multiplier(column("bn_scale"), _BN_SHIFTS[column("bn_code")])
        )
    if _stage(command, "relu"):
        mode, gain = command["RELU.mode"], column("relu") >> 4
        finish = replace(finish, gain=gain)
        # This chip limits before it shifts. The low bits that stay 0 show only in a wide result.
        if gain.any() and (sums_all or command["NEXT1.format"] == 0):
            finish = replace(finish, low=INT16_MIN >> gain, high=INT16_MAX >> gain)
        if mode in (_RELU, _RELU6):
            finish = replace(finish, low=every(0))
        else:
            finish = replace(finish, slope=Multiplier(column("slope"), every(records.SLOPE_SHIFT)))
        if mode == _RELU6:
            clamp = min(command["RELU6.clamp"], INT16_MAX)
            finish = replace(finish, high=np.minimum(INT16_MAX >> gain, clamp))
    if sums_all:
        average = Multiplier(every(command["GAP.mul"]), every(23 - command["GAP.shift"]))
        finish = replace(finish, global_sum=GlobalSum(every(0), average))
    return finish


def _layer(
    command: Command, inputs: int, bodies: np.ndarray, finish: FixedFinish
) -> Conv | Dense | Add | Pass:
    mode = command["CONV.mode"]
    if mode == records.ADD:
        return Add("", (), (), finish, saturate=True)
    if mode not in records.BLOCKS:
        return Pass("", (), (), finish)
    weights = records.unpack_weights(mode, bodies)
    if mode == records.DENSE:
        parts = np.arange(inputs, dtype=np.int32) // ENTRY
        return Dense("", (), (), weights[:, :inputs, 0, 0], finish, parts, inputs // ENTRY)
    pads = pads_of(command, "ZPAD.")
    if mode == records.DEPTHWISE:
        return Conv("", (), (), weights, finish, pads=pads, groups=inputs)
    block = None if mode == records.CONV_RGBA else records.BLOCKS[mode][1]
    return Conv("", (), (), weights, finish, pads=pads, block_channels=block)


DECODER = Kl520Decoder
