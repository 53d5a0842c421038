"""Text about boards: what one said, and what is to be written to it."""

from firmware_bridge.model_image import FlashReport, ModelImage
from firmware_bridge.uart.flash_plan import FlashPlan
from firmware_bridge.uart.monitor import Frame
from firmware_bridge.uart.rom import BootReport
from kneron_mdl._support.notices import printable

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
        f"Writing and reading back take about {plan.line_seconds:.0f} s on the line, plus erasing.",
    )
    return "\n".join(lines)


def describe_flashing(report: FlashReport, count_units: bool) -> str:
    """A finished job. Over USB the firmware does the writing, so there are no units to count."""
    text = f"Saved the old model as {printable(report.backup)}\n" if report.backup else ""
    text += f"Flashed and verified in {report.seconds:.1f} s"
    if count_units:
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
