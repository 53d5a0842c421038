"""Giving models their addresses, the way the vendor's compiler does."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError
from kneron_mdl.parser.fw_info import BUFFERS, STORED
from kneron_mdl.parser.legacy_writer import build_legacy, legacy_obstacle, patch_legacy
from kneron_mdl.parser.model import Model, Segment
from kneron_mdl.parser.reader import parse_setup
from kneron_mdl.parser.relocation import moved_tensors, mover, relocate

ALIGNMENT = 16
_DEFAULT_BASE = 0x80220000  # for a chip whose model space is not known


def aligned(number: int) -> int:
    """The next multiple of `ALIGNMENT`."""
    return number + -number % ALIGNMENT


def place(models: Sequence[Model], generation: str | None) -> list[Model]:
    """The models at their final addresses, each with its commands and setup.bin to match.

    They share one input and one work buffer, and each has an output buffer of its own.
    """
    generation = generation or _generation(models)
    fixed = [model for model in models if _immovable(model)]
    if fixed:
        return _left_in_place(models, fixed[0], generation)
    models = [_with_whole_work_buffer(model) for model in models]
    largest = {name: max(aligned(m.segments[name].size) for m in models) for name in BUFFERS}
    base = _first_address(models[0])
    outputs = base + largest["input"]
    work = outputs + len(models) * largest["output"]
    address = work + largest["work"]
    if gap := _gap_before(models[0], address):  # it would read back as undeclared work buffer
        models[0] = _with_work_size(models[0], largest["work"] + gap)
        address += gap
    placed = []
    for index, model in enumerate(models):
        starts = {"input": base, "output": outputs + index * largest["output"], "work": work}
        if model.segments["output"].overlaps(model.segments["work"]):
            offset = model.segments["output"].address - model.segments["work"].address
            starts["output"] = work + offset
        buffers = {name: Segment(starts[name], model.segments[name].size) for name in BUFFERS}
        try:
            placed.append(_moved(model, buffers, address, generation))
        except (FormatError, UnsupportedError) as error:
            raise type(error)(f"cannot place model {model.id}: {error}") from None
        address = aligned(placed[-1].segments["setup"].end)
    return placed


def _gap_before(model: Model, address: int) -> int:
    """The bytes after `address` at which the commands must start for the weights to be aligned."""
    return -(address + aligned(len(model.commands))) % find_chip(model.target).weight_alignment


def _with_work_size(model: Model, size: int) -> Model:
    work = Segment(model.segments["work"].address, size)
    return replace(model, segments={**model.segments, "work": work})


def _first_address(model: Model) -> int:
    if dram := find_chip(model.target).dram:
        return dram[0]
    return model.segments["input"].address if model.setup else _DEFAULT_BASE


def _generation(models: Sequence[Model]) -> str:
    """The kind of setup.bin that the models came with, or else the oldest that can hold them."""
    stored = {model.generation for model in models if model.setup}
    if len(stored) > 1:
        raise UnsupportedError(
            "models with a legacy and with a FlatBuffers setup.bin cannot share a file; "
            "compile them with the same toolchain"
        )
    if stored:
        return stored.pop()
    if find_chip(models[0].target).legacy_only:
        return "legacy"
    # Firmware that reads both refuses a CPU node in a legacy file.
    is_plain = not any(model.cpu_knots or legacy_obstacle(model) for model in models)
    return "legacy" if is_plain else "flatbuffers"


def _immovable(model: Model) -> str | None:
    if model.addressing != "absolute" or not model.setup:
        return None
    if model.encrypted:
        return "it is encrypted, so the addresses in its commands cannot be changed"
    if model.generation == "flatbuffers":
        return f"it has absolute addresses, and moving those is not known for the {model.target}"
    return None


def _left_in_place(models: Sequence[Model], fixed: Model, generation: str) -> list[Model]:
    """The models as they are, if they already follow each other in one memory image."""
    stored = [model.segments[name] for model in models for name in STORED]
    buffers = [model.segments[name] for model in models for name in BUFFERS]
    image = Segment(stored[0].address, stored[-1].end - stored[0].address)
    gaps = (b.address - a.end for a, b in pairwise(stored))
    is_unchanged = all(
        len(getattr(model, name)) == model.segments[name].size and model.generation == generation
        for model in models
        for name in STORED
    )
    if (
        not is_unchanged
        or not all(map(_setup_is_current, models))
        or any(not 0 <= gap < 2**26 for gap in gaps)
        or any(image.overlaps(buffer) for buffer in buffers)
    ):
        raise UnsupportedError(f"model {fixed.id} would have to move, but {_immovable(fixed)}")
    return list(models)


def _with_whole_work_buffer(model: Model) -> Model:
    """Old files leave memory undeclared, or put the outputs in the work buffer: take all of it."""
    work, output = model.segments["work"], model.segments["output"]
    work = Segment(work.address, work.size + model.spare_bytes)
    if work.overlaps(output):
        if output.address < work.address:
            raise UnsupportedError(f"model {model.id}: its output and work buffers partly overlap")
        work = Segment(work.address, max(work.end, output.end) - work.address)
    return replace(model, segments={**model.segments, "work": work}, spare_bytes=0)


def _moved(model: Model, buffers: Mapping[str, Segment], address: int, generation: str) -> Model:
    old_weights = model.segments["weights"]
    weights = Segment(old_weights.address, max(old_weights.size, len(model.weights)))
    old = {**model.segments, "weights": weights}
    # Relocation may lengthen the stream, which moves the weights, which may lengthen it again.
    room = aligned(len(model.commands))
    address += _gap_before(model, address)
    while True:
        segments = {**buffers, "weights": Segment(address + room, len(model.weights))}
        if segments["weights"].end >= 2**32:
            raise InputError("the models do not fit in a 32-bit address space")
        move = mover(old, segments)
        commands = bytes(model.commands)
        if find_chip(model.target).absolute_addresses:
            commands = relocate(model.target, commands, move)
        if len(commands) <= room:
            break
        room = aligned(len(commands))
    if aligned(len(commands)) < room:  # the KL520's loader expects no gap beyond the alignment
        commands = commands.ljust(room, b"\0")
    setup_address = aligned(segments["weights"].end)
    segments |= {"commands": Segment(address, len(commands)), "setup": Segment(setup_address, 0)}
    moved = replace(moved_tensors(model, segments), commands=memoryview(commands))
    if model.generation == generation and _setup_is_current(model):
        setup = patch_legacy(moved, move) if generation == "legacy" else bytes(model.setup)
    else:
        setup = _new_setup(moved, generation)
    segments["setup"] = Segment(setup_address, len(setup))
    return replace(moved, segments=segments, setup=memoryview(setup))


def _setup_is_current(model: Model) -> bool:
    """Whether the setup.bin that the model came with still describes it."""
    if not model.setup:
        return False
    stored = parse_setup(model.setup, find_chip(model.target), model.segments)
    parts = ("inputs", "outputs", "cpu_knots", "constants")
    return all(getattr(stored, part) == getattr(model, part) for part in parts)


def _new_setup(model: Model, generation: str) -> bytes:
    if model.encrypted:
        raise UnsupportedError("the setup.bin of an encrypted model cannot be written anew")
    if generation == "legacy":
        return build_legacy(model)
    if generation != "flatbuffers" or find_chip(model.target).legacy_only:
        raise UnsupportedError(f"cannot write a {generation!r} setup.bin for the {model.target}")
    from kneron_mdl.parser.flat_writer import build_flat_setup

    return build_flat_setup(model)
