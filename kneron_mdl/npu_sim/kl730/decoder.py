"""Commands of the KL730 and the KL630 to steps. What differs between the two is in their `Chip`."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from kneron_mdl._support.copying import replace
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import FormatError
from kneron_mdl.graph import Add, Conv, FixedFinish
from kneron_mdl.graph.finishes import Finish
from kneron_mdl.graph.shapes import Pads
from kneron_mdl.npu_sim.decoder import (
    DecodedStream,
    Decoder,
    LayerOutline,
    Setup,
    copy_layer,
    max_pool,
)
from kneron_mdl.npu_sim.dram import buffer_range, check_range
from kneron_mdl.npu_sim.isa import Command
from kneron_mdl.npu_sim.kl730 import features, records
from kneron_mdl.npu_sim.kl730.inputs import CoreInput, core_input
from kneron_mdl.npu_sim.kl730.layers import SUM_BITS, ConvSettings, average_layer, conv_layer
from kneron_mdl.npu_sim.kl730.nmem import ByteList, RingTensor, RingView, no_entries, read_view
from kneron_mdl.npu_sim.kl730.records import GROUP
from kneron_mdl.npu_sim.rules import Rules
from kneron_mdl.npu_sim.steps import (
    ALL_LANES,
    BY_CHANNEL,
    BY_CHANNEL_15,
    BY_COLUMN,
    ENTRY,
    EVERYTHING,
    Compute,
    Deferred,
    Gather,
    NmemTensor,
    Packing,
    Shape,
    Step,
    Together,
    Transfer,
)
from kneron_mdl.parser.model import Model

_END = 0x81
_USUAL_RUN_VALUE = 0x38000001  # `go`, and three bits that presumably select the rounding
_MAX_QUEUED_BYTES = 1 << 30  # refetches included; the real models queue 0.2 to 4 MB
_PACKINGS = {features.BYTES: BY_CHANNEL, features.WORDS: BY_CHANNEL_15, features.COLUMNS: BY_COLUMN}
_STEP_FIELDS = ("CONV.mode", "CONV.ch_resume", "CONV.full_ch", "PCONV.trim", "CONV.oformat")
_EVEN_COLUMNS = (slice(None), slice(None, None, 2))
# The registers that change between CONV commands of one setup. Its checks read none of them.
_ADDRESSES = r"(NMEM_)?[RW]DMA.*|GETW.*|R\d|NMEM_FM\d_[ABC]0|NMEM_ST\d_0"


class _CoreStep(NamedTuple):
    """What a core's steps of one setup share, and their result wherever that starts."""

    shared: Compute
    result: RingTensor | None


class Kl730Decoder(Decoder):
    evidence = "spec"
    open_rules = (
        "block_rounding", "shift_rounding", "store_rounding", "store_steps", "low_bit",
        "narrow_rounding", "average_rounding", "average_steps",
    )  # fmt: skip
    works_in_bands = False

    def __init__(self, model: Model, rules: Rules) -> None:
        super().__init__(model, rules)
        buffer_range(model)  # refuses absurd buffers
        self._chip = find_chip(model.target)
        self._ring_entries = self._chip.nmem_bytes // ENTRY
        self._ring = records.WeightRing(self._chip.weight_ring_bytes)
        self._inputs: dict[Setup, list[CoreInput]] = {}
        self._core_steps: dict[tuple[Setup, int], _CoreStep] = {}
        self._queues = records.RecordQueues()
        self._queued_bytes = 0
        self._from_dram = True  # whether the records in the queues were fetched, or only repeated
        self._fetches: dict[bytes, list[bytes]] = {}  # tiles repeat the same few
        self._layers: dict[ConvSettings, Conv | Add] = {}
        self._padded_layers: dict[tuple[Conv, Pads], Conv] = {}
        self._damage: FormatError | None = None
        self._just_refetched = False
        # The position of a layer, by the offset of a command and by its `features.summary`.
        self._layer_at: dict[int | tuple[str, int, int], int] = {}

    def decode(self, earlier: DecodedStream | None = None) -> DecodedStream:
        decoded = super().decode(earlier)
        if self._damage and len(decoded.missing) == 1:
            raise self._damage
        return decoded

    def check(self, command: Command) -> None:
        if command.name in ("CONV", "PFUNC"):
            if self.decoded.missing and command.offset in self._layer_at:
                return  # another turn of a loop shows nothing new
            self._enter_layer(command)
        if command.name == "CONV":
            self.check_setup(command.all_but(_ADDRESSES), features.check)
            return
        features.check(self, command)
        has_room = self._queued_bytes <= _MAX_QUEUED_BYTES
        if command.name == "GETW" and not command["GETW.decompress"] and has_room:
            try:
                self._fetch(command)  # here, so that unknown records are found after other features
            except FormatError as damage:
                self._note_damage(damage)

    def _note_damage(self, damage: FormatError) -> None:
        """So few modes are known that an unknown one can look like damage. Go on looking."""
        if not self.decoded.missing:
            self._damage = damage
            self.unknown(f"what looks like damage ({damage})")

    def ends_model(self, command: Command, following: Command | None) -> bool:
        code, run_value = command.arguments["code"], self.model.run_value
        self.unknown(f"the interrupt {code:#x}", code != _END)
        self.inferred(
            f"npu_run_val = {run_value:#x}, which may select another rounding",
            run_value not in (0, _USUAL_RUN_VALUE),
        )
        if len(self._queues) and not self.decoded.missing:
            raise self.damaged(f"{len(self._queues)} weight records are left over")
        return code == _END

    def ends_layer(self, command: Command) -> bool:
        return False  # tiles of several layers take turns, so `_enter_layer` keeps the count

    def translate(self, command: Command) -> Step | None:
        if command.name == "GETW":
            return None
        try:
            if command.name in features.BANKS:
                return self._transfer(command)
            return self._conv(command) if command.name == "CONV" else self._pfunc(command)
        except records.UnknownRecord as feature:
            self.unknown(str(feature))
        except FormatError as damage:
            self._note_damage(damage)
        return None

    def _enter_layer(self, command: Command) -> None:
        """Find a command's layer: an earlier one in a loop, a series or after a refetch."""
        outline, summary = self.decoded.outline, features.summary(command)
        resumes = command.name == "CONV" and command["CONV.ch_resume"]
        layer = self._layer_at.get(command.offset)
        if layer is None and (resumes or self._just_refetched):
            layer = self._layer_at.get(summary)
        if layer is None:
            layer = len(outline)
            outline.append(LayerOutline(*summary, command.offset))
        self.layer = self._layer_at[command.offset] = self._layer_at[summary] = layer
        self._just_refetched = False
        if command.name == "PFUNC" or command["CONV.full_ch"]:
            stages = tuple(features.stage_names(command))
            outline[layer] = LayerOutline(*summary, outline[layer].offset, stages)

    def _fetch(self, command: Command) -> None:
        self._just_refetched = bool(command.arguments["refetch"])
        self._from_dram = not self._just_refetched
        if self._just_refetched:
            start, stop = command["GETW2.rptr"], command["GETW3.wptr"]
            if not stop <= start <= self._chip.weight_ring_bytes:
                raise self.damaged(f"it refetches from {start} to {stop} bytes back in the ring")
            self.unknown("a refetch while records wait", self._queues and not self.decoded.missing)
            data = self._ring.rewind(start, stop)
        else:
            data = self.weight_range(command["GETW0.sa"], command["GETW1.len"]).tobytes()
            self._ring.write(data)
        self._queued_bytes += len(data)
        if self._queued_bytes > _MAX_QUEUED_BYTES:
            raise self.damaged(f"the stream has queued over {_MAX_QUEUED_BYTES} bytes of weights")
        if data not in self._fetches:
            with self.naming_the_place():
                self._fetches[data] = list(filter(self._is_known, records.split_records(data)))
        if not self.decoded.missing:
            self._queues.extend(self._fetches[data])
            if len(self._queues) * ENTRY > 2 * len(self.model.weights):
                raise self.damaged("it queues the weights again and again without using them")

    def _is_known(self, record: bytes) -> bool:
        if problem := records.record_form_problem(record, self._chip.bias_bits):
            self.unknown(problem)
        return not problem

    def _view(self, starts: tuple[str, ...], stem: str, parts: str) -> RingView:
        return read_view(self.command, self._ring_entries, starts, stem, parts)

    def _check_fit(self, entries: int) -> None:
        if not 0 < entries <= self._ring_entries:
            raise self.damaged(
                f"it uses {entries} entries; on-chip memory has {self._ring_entries}"
            )

    def _transfer(self, command: Command) -> Transfer:
        outside, block = features.transfer_registers(command)
        start, line_pitch, plane_pitch, length = (command[f"{outside}{n}"] for n in range(4))
        planes, lines = command[f"{block}0.ch"], command[f"{block}1.line"]
        view = self._view((f"NMEM_{command.name}0",), f"NMEM_{command.name}", "1 2 3 4")
        self._check_fit(view.entry_count)
        size = planes * lines * length
        if size != view.entry_count * ENTRY:
            raise self.damaged(f"it pairs {size} bytes of DRAM with {view.entry_count} entries")
        name = features.BANKS[command.name][command.arguments["bank"]]
        if (bank := self.model.segments.get(name)) is None:
            raise self.damaged(f"the model has no {name} buffer")
        self.check_alignment(bank.address)
        span = (planes - 1) * plane_pitch + (lines - 1) * line_pitch + length
        check_range(range(bank.address, bank.end), bank.address + start, span, self.place)

        def entries() -> tuple[np.ndarray, np.ndarray]:
            starts = np.arange(planes)[:, None] * plane_pitch + np.arange(lines) * line_pitch
            in_dram = starts[..., None] // ENTRY + np.arange(length // ENTRY)
            return in_dram.ravel(), view.entries().ravel()

        return Transfer(command.offset, command.name == "WDMA", bank.address + start, size, entries)

    def _conv(self, command: Command) -> Together:
        if (each_core := self._inputs.get(self.setup)) is None:
            each_core = self._inputs[self.setup] = self._core_inputs(command)
        settings = self._take_records(command)
        if (layer := self._layers.get(settings)) is None:
            layer = self._layers[settings] = conv_layer(settings)
            self._note_unconfirmed(layer.finish)
        taken = chain(settings.biases, *settings.weights) if self._from_dram else ()
        fetched = sum(len(record.data) for record in taken)
        parts = [self._core_step(own, layer, fetched * (own is each_core[0])) for own in each_core]
        return Together(command.offset, tuple(parts))

    def _core_inputs(self, command: Command) -> list[CoreInput]:
        mode, cores = command["CONV.mode"], features.cores_of(command)
        inputs, outputs = command["FMAP.ch"], command["NEXT.ch"]
        fits = inputs == outputs or mode not in (records.DEPTHWISE, records.SCALE, records.ADD)
        if not (cores and inputs and outputs and fits):
            raise self.damaged(f"it makes {outputs} channels of {inputs} on {len(cores)} cores")
        with self.naming_the_place():
            return [core_input(command, core, self._ring_entries) for core in cores]

    def _take_records(self, command: Command) -> ConvSettings:
        mode, cores, inputs = command["CONV.mode"], command["CONV.core_en"], command["FMAP.ch"]
        groups, stores = range(command["NEXT.ch"] // GROUP), command["CONV.full_ch"]
        rectifies = bool(stores and command["PCONV.post_relu"])
        queues = self._queues
        with self.naming_the_place():
            return ConvSettings(
                mode,
                inputs,
                tuple(queues.take_weights(mode, cores, inputs // GROUP) for _ in groups),
                tuple(queues.take(records.PCONV, 0, cores) for _ in groups if stores),
                self._chip.bias_bits,
                rectifies,
                command["RELU6.clamp"] if rectifies and command["RELU.post_relu_mode"] else None,
                bool(stores and command["CONV.oformat"]),
            )

    def _note_unconfirmed(self, finish: Finish) -> None:
        if not isinstance(finish, FixedFinish) or finish.gain is None:
            return
        shifts_right = finish.bias_shift.max() > 0 or finish.gain.min() < 0
        self.inferred("a fine_shift or gain_shift that drops bits", shifts_right)
        if finish.high is not None:
            below = (np.ldexp(finish.high + 1, finish.gain) < 2 ** (SUM_BITS - 1)).any()
            self.inferred("a clamp below full scale", below)

    def _core_step(self, source: CoreInput, layer: Conv | Add, fetched: int) -> Compute:
        command, key = self.command, (self.setup, source.core)
        if key not in self._core_steps:
            self._core_steps[key] = self._first_core_step(source, layer)
        shared, result = self._core_steps[key]
        step = replace(
            shared,
            offset=command.offset,
            operands=tuple([operand.placed(command) for operand in source.operands]),
            layer=self._padded(layer, source.pads),
            result=result.placed(command) if result else None,
            weight_bytes=fetched,
        )
        made = self.setup_result_shape(step)
        if result and result.shape != made:
            raise self.damaged(f"a tensor of shape {made} does not fill a view of {result.shape}")
        return step

    def _first_core_step(self, source: CoreInput, layer: Conv | Add) -> _CoreStep:
        mode, resumes, finishes, trims, result_format = self.command.read(_STEP_FIELDS)
        result = None
        if finishes:
            stem, packing = f"NMEM_ST{source.core}_", _PACKINGS[result_format]
            view = self._view((), stem, "1 2 3 4")
            shape = (GROUP * view.groups, view.rows, view.columns)
            self._check_filled(view, packing, shape)
            lanes = self.command[stem + "5"]
            result = RingTensor(packing, shape, ((0, view, 0),), (stem + "0",), lanes)
        step = Compute(
            self.command.offset,
            "CONV",
            mode,
            (),
            layer,
            crop=source.crop,
            resumes=bool(resumes),
            finishes=bool(finishes),
            keep=_EVEN_COLUMNS if finishes and trims else EVERYTHING,
            core=source.core,
        )
        return _CoreStep(step, result)

    def _padded(self, layer: Conv | Add, pads: Pads) -> Conv | Add:
        """One object for all tiles with this padding, so that lifting need not compare weights."""
        if not (isinstance(layer, Conv) and any(pads)):
            return layer
        if (layer, pads) not in self._padded_layers:
            self._padded_layers[layer, pads] = replace(layer, pads=pads)
        return self._padded_layers[layer, pads]

    def _filling(
        self, view: RingView, packing: Packing, shape: Shape, lanes: int = ALL_LANES
    ) -> NmemTensor:
        """The tensor in a view, which it must fill exactly."""
        self._check_filled(view, packing, shape)
        return NmemTensor(packing, shape, Deferred(RingView.entries, (view,)), lanes=lanes)

    def _check_filled(self, view: RingView, packing: Packing, shape: Shape) -> None:
        self._check_fit(view.entry_count)
        found = (view.groups, view.rows, view.columns * view.size)
        if found != packing.grid(shape) or view.size != packing.span:
            raise self.damaged(f"a tensor of shape {shape} does not fill a view of {found} entries")

    def _dealt_view(self, stem: str, starts: str) -> RingView:
        view = self._view(tuple(stem + letter for letter in starts), stem, "0 1 2 3")
        return view._replace(rows=self.command[stem + "4.total_row"])

    def _pfunc(self, command: Command) -> Compute | Gather:
        mode, result_format = command["PFUNC.mode"], command["PFUNC.oformat"]
        if mode == features.GATHER:
            return self._gather(command)
        is_max_pool = mode == features.POOL and command["POOL.op"] == features.MAX
        target = self._dealt_view("NMEM_PO", "AB" if is_max_pool else "ABCD")
        if mode == features.FILL:
            shape = (GROUP * target.groups, target.rows, target.columns)
            source = NmemTensor(BY_CHANNEL, shape, Deferred(no_entries, (BY_CHANNEL.grid(shape),)))
        else:
            channels = command["PFMAP1.ch"]
            channels += 0 if result_format == features.COLUMNS else -channels % GROUP
            shape = (channels, command["PFMAP0.row"], command["PFMAP0.col"])
            view = self._dealt_view("NMEM_PI", "ABCD")
            source = self._filling(view, _PACKINGS[command["PFUNC.iformat"]], shape)
        layer = copy_layer(shape[0], 16 if result_format == features.WORDS else 8)
        if mode == features.POOL and not is_max_pool:
            with self.naming_the_place():
                taken = [self._queues.take(records.PFUNC, 0) for _ in range(shape[0] // GROUP)]
            layer = average_layer(taken, command["POOL.gap_mul"], self.rules)
        pool = max_pool(2, 2, (0, 0, 0, 0), self.rules) if is_max_pool else None
        step = Compute(command.offset, "PFUNC", mode, (source,), layer, pool=pool)
        packing, lanes = _PACKINGS[result_format], command["NMEM_PO5"]
        return replace(step, result=self._filling(target, packing, self.result_shape(step), lanes))

    def _gather(self, command: Command) -> Gather:
        sides = {stem: ByteList.of(command, stem) for stem in ("NMEM_FTR", "NMEM_FTW")}
        sizes = {side.lines * side.length for side in sides.values()}
        if len(sizes) > 1 or any(
            side.length > side.run_length * command[stem + "2.ig_len"]
            for stem, side in sides.items()
        ):
            raise self.damaged("the lengths of its two lists of bytes do not agree")
        self._check_fit(-(-sizes.pop() // ENTRY))
        source, target = (
            Deferred(ByteList.addresses, (side, self._ring_entries)) for side in sides.values()
        )
        return Gather(command.offset, source, target)


DECODER = Kl730Decoder
