"""The models of virtual firmware: kept in flash, loaded into DDR and run on the simulator."""

from collections.abc import Sequence

from firmware_bridge.model_image import stored_info
from firmware_bridge.virtual.machine import Machine
from kneron_mdl import dram_formats, parser
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError
from kneron_mdl.core.flash_maps import INFO_BYTES
from kneron_mdl.core.raw_output import Node
from kneron_mdl.npu_sim.simulator import Simulator
from kneron_mdl.parser.fw_info import STORED, parse_fw_info
from kneron_mdl.parser.reader import parse_loose


class Models:
    """A record, and whatever lies in DDR. No checksum is looked at, so a damaged model runs."""

    def __init__(self, board: Machine, fw_info: bytes, legacy_only: bool = False) -> None:
        self.fw_info = fw_info
        self.info = parse_fw_info(memoryview(fw_info))
        self.ids = [entry.id for entry in self.info.entries]
        self.from_flash = False
        self._board = board
        self._legacy_only = legacy_only
        self._size = self.info.total_size
        self._parsed: tuple[int, parser.Nef] | None = None  # after so many changes of the DDR
        self._simulators: dict[int, Simulator] = {}

    def receive(self, all_models: bytes) -> None:
        """Put what has come of all_models.bin in its place."""
        self._board.memory.write(self.info.image_address, all_models)

    def load_from_flash(self) -> None:
        """Copy each model, but nothing between them."""
        board = self._board
        for entry in self.info.entries:
            address = entry.segments["commands"].address
            size = sum(
                entry.segments[name].size + -entry.segments[name].size % 16 for name in STORED
            )
            source = board.flash.layout.models_address + address - self.info.image_address
            board.memory.write(address, board.flash.read(source, min(size, self._size + 16)))
        self.from_flash = True

    def image(self) -> bytes:
        """all_models.bin as it lies in DDR."""
        return self._board.memory.read(self.info.image_address, self._size)

    def setups(self) -> list[bytes]:
        """Each model's setup.bin as it lies in DDR."""
        segments = [entry.segments["setup"] for entry in self.info.entries]
        return [self._board.memory.read(s.address, min(s.size, self._size)) for s in segments]

    def model(self, model_id: int) -> parser.Model:
        """One model, from what lies in DDR now."""
        changes = self._board.memory.changes
        if self._parsed is None or self._parsed[0] != changes:
            parts = memoryview(self.fw_info), memoryview(self.image())
            self._parsed = changes, parse_loose(*parts, find_chip(self._board.chip))
            self._simulators = {}
        model = self._parsed[1].model(model_id)
        if self._legacy_only and model.generation != "legacy":
            raise InputError("first-generation firmware cannot read a FlatBuffers setup.bin")
        return model

    def run(self, model_id: int, buffers: Sequence[bytes]) -> list[Node]:
        """Run one model on inputs in their DRAM layouts."""
        model = self.model(model_id)
        if model_id not in self._simulators:
            rules = self._board.options.rules
            self._simulators[model_id] = Simulator(model, threads=1, rules=rules)
        outputs = self._simulators[model_id].run_buffers(buffers)
        return [
            _node(t, data, model.target) for t, data in zip(model.outputs, outputs, strict=True)
        ]

    def preprocess(
        self, model_id: int, index: int, frame: dram_formats.Frame, how: dram_formats.Preprocessing
    ) -> bytes:
        """A picture as the buffer of input number `index`."""
        model = self.model(model_id)
        return bytes(dram_formats.preprocess_to_dram(frame, model.inputs[index], model.target, how))


def _node(tensor: parser.Tensor, data: bytes, chip: str) -> Node:
    _, channels, height, width = tensor.shape
    layout = find_chip(chip).format_number(tensor.layout) or 0
    shape = (channels, height, width)
    return Node(tensor.index, shape, layout, tensor.radix[0], tensor.scale[0], data)


def is_usable(board: Machine, fw_info: bytes, heap_tail: int) -> bool:
    """Whether `fw_info` is a model record that keeps below what the firmware has allocated."""
    found = stored_info(fw_info.ljust(INFO_BYTES, b"\xff"), board.chip)
    if found is None or len(fw_info) not in range(len(found), INFO_BYTES + 1):
        return False
    info = parse_fw_info(memoryview(found))
    return max(info.dram_end, info.image_address + info.total_size) < heap_tail


def flashed_record(board: Machine) -> bytes | None:
    """The fw_info.bin in flash, if there is one that the firmware takes."""
    fw_info = stored_info(board.flash.read(board.flash.layout.info_address, INFO_BYTES), board.chip)
    return fw_info if fw_info and is_usable(board, fw_info, board.family.ddr[1]) else None


def write_flashed(board: Machine, fw_info: bytes, all_models: bytes) -> None:
    """Store a model as firmware does: unchecked, and the record first."""
    write_checked(board, board.flash.layout.info_address, fw_info)
    write_checked(board, board.flash.layout.models_address, all_models)


def write_checked(board: Machine, address: int, data: bytes) -> None:
    """Erase, program and read back."""
    flash, unit = board.flash, board.flash.layout.unit_bytes
    for offset in range(0, len(data), unit):
        flash.erase(address + offset)
        flash.program(address + offset, data[offset : offset + unit])
    if flash.read(address, len(data)) != data:
        raise InputError(f"the data at {address:#x} read back wrong")
