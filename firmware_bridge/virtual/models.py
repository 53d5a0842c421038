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
from kneron_mdl.parser.fw_info import parse_fw_info
from kneron_mdl.parser.reader import parse_loose


class Models:
    """Models in DDR. As in stock firmware no checksum is looked at, so a damaged model runs."""

    def __init__(self, board: Machine, fw_info: bytes, all_models: bytes) -> None:
        self.fw_info = fw_info
        self.info = parse_fw_info(memoryview(fw_info))
        self.ids = [entry.id for entry in self.info.entries]
        self._board = board
        self._size = len(all_models)
        self._nef: parser.Nef | None = None
        self._simulators: dict[int, Simulator] = {}
        board.memory.write(self.info.image_address, all_models)

    def image(self) -> bytes:
        """all_models.bin as it lies in DDR."""
        return self._board.memory.read(self.info.image_address, self._size)

    def setups(self) -> list[bytes]:
        """Each model's setup.bin as it lies in DDR."""
        segments = [entry.segments["setup"] for entry in self.info.entries]
        return [self._board.memory.read(s.address, min(s.size, self._size)) for s in segments]

    def model(self, model_id: int) -> parser.Model:
        if self._nef is None:
            self._nef = parse_loose(
                memoryview(self.fw_info), memoryview(self.image()), find_chip(self._board.chip)
            )
        return self._nef.model(model_id)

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


def plausible(board: Machine, fw_info: bytes, models_bytes: int) -> bool:
    """Whether `fw_info` is a model record whose image fits the DDR."""
    found = stored_info(fw_info.ljust(INFO_BYTES, b"\xff"), board.chip)
    if found is None or len(fw_info) not in range(len(found), INFO_BYTES + 1):
        return False
    return parse_fw_info(memoryview(found)).image_address + models_bytes <= board.family.ddr[1]


def read_flashed(board: Machine) -> tuple[bytes, bytes] | None:
    """The fw_info.bin and all_models.bin in flash, if there are any."""
    layout = board.flash.layout
    fw_info = stored_info(board.flash.read(layout.info_address, INFO_BYTES), board.chip)
    if fw_info is None:
        return None
    size = parse_fw_info(memoryview(fw_info)).total_size
    if not plausible(board, fw_info, size):
        return None
    return fw_info, board.flash.read(layout.models_address, size)


def write_flashed(board: Machine, fw_info: bytes, all_models: bytes) -> None:
    """Store a model as firmware does: at its own addresses, reading each part back."""
    flash, layout = board.flash, board.flash.layout
    if layout.models_address + len(all_models) > layout.end_address:
        raise InputError("the model does not fit the flash")
    flash.erase(layout.info_address)
    for start, data in ((layout.models_address, all_models), (layout.info_address, fw_info)):
        for offset in range(0, len(data), layout.unit_bytes):
            flash.erase(start + offset)
            flash.program(start + offset, data[offset : offset + layout.unit_bytes])
        if flash.read(start, len(data)) != data:
            flash.erase(layout.info_address)
            raise InputError(f"the data at {start:#x} read back wrong")
