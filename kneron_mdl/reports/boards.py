"""Text about boards: what one said, and what is to be written to it."""

from collections.abc import Sequence
from typing import Any

from firmware_bridge.board import BoardInfo, Mismatch, StoredModels
from firmware_bridge.flash_contents import FlashContents, model_contents
from firmware_bridge.model_image import FlashReport, ModelImage
from firmware_bridge.uart.flash_plan import FlashPlan
from firmware_bridge.uart.monitor import Frame
from firmware_bridge.uart.rom import BootReport
from kneron_mdl._support.notices import printable
from kneron_mdl._support.text import table

_STATES = {
    "menu": "waiting at the menu, ready to flash",
    "xmodem": "waiting for XMODEM, ready to flash",
    "booting": "booting; to flash, set the strap to UART boot and reset",
}


def describe_boot(report: BootReport) -> str:
    """The chip and its boot mode."""
    return (
        f"Chip: {report.chip or 'not shown by the ROM'}\n"
        f"Boot mode: {printable(report.mode)} ({_STATES[report.state]})"
    )


def describe_image(image: ModelImage) -> str:
    """The chip, the models and their size."""
    ids = ", ".join(map(str, image.model_ids))
    size = len(image.fw_info) + len(image.all_models)
    return f"{image.chip}, model {ids}: {size} bytes"


def describe_plan(plan: FlashPlan) -> str:
    """What goes where, and how long it takes."""
    image, where = plan.image, plan.flash_map
    units = len(plan.units())
    end = where.models_address + units * where.unit_bytes
    lines = (
        describe_image(image),
        f"Map {where.name}: {where.kind.upper()} flash, in units of {where.unit_bytes} bytes",
        f"  fw_info.bin     {where.info_address:#09x}  {len(image.fw_info)} bytes",
        f"  all_models.bin  {where.models_address:#09x}  {len(image.all_models)} bytes, "
        f"{units} unit(s), up to {end:#09x}",
        f"Writing and verifying take about {plan.line_seconds:.0f} s on the line, plus erasing.",
    )
    return "\n".join(lines)


def describe_usb_plan(image: ModelImage) -> str:
    """What goes to a USB device."""
    return f"{describe_image(image)}\nThe device's firmware chooses the addresses."


def plan_facts(image: ModelImage, plan: FlashPlan | None) -> dict[str, Any]:
    """A model's plan for scripts. Without a `plan`, the firmware chooses the addresses."""
    placed = contents_facts(model_contents(image, plan.flash_map)) if plan else {}
    return {"chip": image.chip, "model_ids": image.model_ids, **placed}


def contents_facts(contents: FlashContents) -> dict[str, Any]:
    """What goes where, for scripts."""
    regions = [
        {"name": r.name, "address": r.address, "bytes": len(r.data)} for r in contents.regions
    ]
    return {"chip": contents.flash_map.chip, "map": contents.flash_map.name, "regions": regions}


def describe_contents(contents: FlashContents, over_usb: bool) -> str:
    """The parts of firmware or of an image, in the order of writing."""
    where = contents.flash_map
    if over_usb:
        names = dict.fromkeys(r.name for r in contents.regions if not r.for_booting)
        return f"{where.chip} {contents.kind}: {', '.join(names)}; any loader stays as it is"
    rows = [(r.name, f"{r.address:#09x}", f"{len(r.data)} bytes") for r in contents.regions]
    return f"{where.chip} {contents.kind}, map {where.name}:\n{table(rows, (2,), 2)}"


def describe_mismatches(mismatches: Sequence[Mismatch]) -> str:
    """Where a flash stops holding what it should."""
    places = (f"{each.name} from byte {each.offset:#x}" for each in mismatches)
    return f"the flash differs: {'; '.join(places)}"


def describe_board(info: BoardInfo) -> str:
    """The chip, the firmware and the models."""
    serial = f", KN number {info.kn_number:#010x}" if info.kn_number else ""
    version = f", version {info.version}" if info.version else ""
    flashed = "not known" if "flashed" in info.unknown else _describe_models(info.flashed)
    lines = [
        info.chip + serial,
        f"  Firmware: {info.firmware}{version}",
        f"  In flash: {flashed}" + (f" (map {info.flash_map})" if info.flash_map else ""),
    ]
    return "\n".join(
        lines + ([f"  Loaded: {_describe_models(info.loaded)}"] if info.loaded else [])
    )


def _describe_models(models: StoredModels | None) -> str:
    if models is None:
        return "no model"
    size = f", {models.size_bytes} bytes" if models.size_bytes else ""
    checksum = "" if models.crc32 is None else f", CRC {models.crc32:#010x}"
    return f"model {', '.join(map(str, models.ids))}{size}{checksum}"


def describe_flashing(report: FlashReport, count_units: bool) -> str:
    """A finished job. Over USB the firmware does the writing, so there are no units to count."""
    text = f"Saved the old model as {printable(report.backup)}\n" if report.backup else ""
    text += f"Flashed and verified in {report.seconds:.1f} s"
    if count_units or not report.written_units:
        text += f": {report.written_units} unit(s) written, {report.skipped_units} right already"
    return text + (f", {report.retries} frame(s) repeated" if report.retries else "")


def describe_frame(number: int, frame: Frame) -> str:
    """One picture's boxes."""
    time = "" if frame.seconds is None else f" at {frame.seconds:.3f} s"
    lost = "" if frame.complete else " (some lines were lost)"
    lines = [f"Frame {number}, {frame.camera}{time}: {len(frame.boxes)} box(es){lost}"]
    lines += [
        f"  class {box.label}  score {box.score:.3f}  ({box.x1}, {box.y1}) to ({box.x2}, {box.y2})"
        for box in frame.boxes
    ]
    return "\n".join(lines)
