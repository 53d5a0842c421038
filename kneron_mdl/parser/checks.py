"""What can be checked about a file without looking into its commands."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, pairwise

from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.flash_maps import FLASH_MAPS, INFO_BYTES, MAX_MODELS
from kneron_mdl.core.records import CPU, START
from kneron_mdl.parser import legacy
from kneron_mdl.parser.checksums import checksums
from kneron_mdl.parser.fw_info import BUFFERS, STORED, parse_fw_info
from kneron_mdl.parser.model import Model, Segment
from kneron_mdl.parser.nef import Nef
from kneron_mdl.parser.soundness import labelled_tensors, tensor_faults

_CPU_NODE_BYTES = 212  # the firmware skips this much, without reading the counts


@dataclass(frozen=True)
class Finding:
    """Something that a check found. Only an "error" makes a file unsound."""

    severity: str  # "error", "warning" or "note"
    message: str
    model_id: int | None = None


def check(nef: Nef) -> list[Finding]:
    """Check checksums, bounds, overlaps, and the fit in the chip's memory and firmware."""
    findings = [Finding("error", crc.complaint()) for crc in checksums(nef) if not crc.matches]
    if nef.fw_info:
        findings += _image_findings(nef)
        findings += (Finding("error", fault) for fault in _segment_faults(nef))
        findings += capacity_findings(nef)
    findings += (Finding("error", f"in the file's header, {x}") for x in _overlaps(nef.buffers))
    for model in nef.models:
        findings += _model_findings(model, nef)
    return findings


def firmware_needed(nef: Nef) -> str:
    """The generation of the file, and the firmware that can load it."""
    generations = {model.generation for model in nef.models}
    if "kne" in generations:
        return f"KNE (NEF version 2); needs {nef.target} firmware and Kneron PLUS 3"
    if "flatbuffers" in generations and find_chip(nef.target).legacy_header:
        return (
            f"FlatBuffers setup.bin (the default from toolchain 0.20.0); needs {nef.target} "
            "firmware from SDK or Kneron PLUS 2. For 1.x firmware, compile with flatbuffer=False"
        )
    if "flatbuffers" in generations:
        return f"FlatBuffers setup.bin; needs {nef.target} firmware"
    return f"legacy setup.bin; any {nef.target} firmware reads it (SDK 1 or 2)"


def capacity_findings(nef: Nef) -> Iterator[Finding]:
    """Whether the models fit the stock firmware's tables, memory and flash."""
    if not nef.fw_info:
        return
    if len(nef.models) > MAX_MODELS or len(nef.fw_info) > INFO_BYTES:
        yield Finding("error", f"{len(nef.models)} models; the firmware takes at most {MAX_MODELS}")
    chip = find_chip(nef.target)
    dram = chip.dram
    used = [segment for model in nef.models for segment in model.segments.values() if segment.size]
    if dram and used:
        start, end = min(segment.address for segment in used), max(segment.end for segment in used)
        taken = f"the models take memory from {start:#x} to {end:#x} ({end - start} bytes)"
        limit = max(dram[1], chip.heap_start)
        if start < dram[0] or end > limit:
            yield Finding(
                "error",
                f"{taken}, which does not fit the {nef.target} firmware's model space, "
                f"{dram[0]:#x} to {limit:#x} ({limit - dram[0]} bytes)",
            )
        elif end > dram[1]:
            yield Finding(
                "warning",
                f"{taken}, more than the {dram[1] - dram[0]} that the vendor documents; the "
                "firmware loads them, but may lack room for its picture buffers",
            )
    flash = next((flash for flash in FLASH_MAPS if flash.chip == nef.target), None)
    if flash and len(nef.all_models) > (room := flash.end_address - flash.models_address):
        yield Finding("warning", f"all_models.bin exceeds the {room} bytes of flash for models")


def _image_findings(nef: Nef) -> Iterator[Finding]:
    info = parse_fw_info(nef.fw_info)
    size = len(nef.all_models)
    if not size:
        yield Finding("error", "all_models.bin is missing; put it beside fw_info.bin")
        return
    if info.checksum is None:
        yield Finding("warning", "this old fw_info.bin has no checksums: damage cannot be seen")
    elif nef.kind != "NEF" and any(model.encrypted for model in nef.models):
        message = "the checksums are those from before encryption: damage cannot be seen"
        yield Finding("note", message)
    if info.total_size not in (size, size + -size % 16):
        yield Finding("error", f"all_models.bin has {size} bytes, not the {info.total_size} stated")
    if info.dram_end != info.image_address + info.total_size:
        yield Finding("error", f"fw_info.bin states the wrong end address {info.dram_end:#x}")
    if len({model.generation for model in nef.models}) > 1:
        yield Finding("error", "the file mixes legacy and FlatBuffers setup.bin")


def _segment_faults(nef: Nef) -> Iterator[str]:
    """Stored parts may overlap nothing. Models share buffers, and outputs may use the work one."""
    named = [
        (segment, name, f"the {name} segment of model {model.id}")
        for model in nef.models
        for name, segment in model.segments.items()
        if segment.size
    ]
    for segment, _, label in named:
        if segment.address % 16:
            yield f"{label} is at {segment.address:#x}, which is not a multiple of 16"
        if segment.end > 2**32:
            yield f"{label} ends beyond the 32-bit address space"
    named.sort(key=lambda entry: entry[0].address)
    stored = [entry for entry in named if entry[1] in STORED]
    for (first, _, label), (second, _, other) in pairwise(stored):
        if first.overlaps(second):
            yield f"{label} overlaps {other}"
    for buffer, name, label in named:
        others = (other for segment, _, other in stored if segment.overlaps(buffer))
        if name in BUFFERS and (other := next(others, "")):
            yield f"{label} overlaps {other}"
    for model in nef.models:
        for name in ("output", "work"):
            if model.segments["input"].overlaps(model.segments[name]):
                yield f"the input segment of model {model.id} overlaps its {name} segment"


def _overlaps(buffers: Mapping[str, Segment]) -> Iterator[str]:
    """The buffers of a KNE that share bytes. Where all start at 0, the file does not place them."""
    placed = {name: buffer for name, buffer in buffers.items() if name != "constants"}
    if any(buffer.address for buffer in placed.values()):
        for first, second in combinations(placed, 2):
            if placed[first].overlaps(placed[second]):
                yield f"the {first} buffer overlaps the {second} buffer"


def _model_findings(model: Model, nef: Nef) -> Iterator[Finding]:
    errors = list(tensor_faults(model))
    warnings: list[str] = []
    if model.target != nef.target:
        errors.append(f"it is for the {model.target}, but the file is for the {nef.target}")
    if nef.kind != "fw_info.bin":
        errors += _port_faults(model)
    if model.generation == "legacy" and model.setup:
        errors += _legacy_faults(model) if nef.fw_info else ()
        warnings += _legacy_warnings(model)
    errors += _firmware_faults(model)
    errors += _overlaps(model.segments) if model.generation == "kne" else ()
    for label, tensor in labelled_tensors(model):
        if tensor.layout.startswith("unknown"):
            warnings.append(f"{label} has a layout that is not known: {tensor.layout}")
    if nef.kind != "fw_info.bin":
        warnings += model.obstacles
    yield from (Finding("error", message, model.id) for message in errors)
    yield from (Finding("warning", message, model.id) for message in warnings)
    if model.encrypted:
        bound = f", device {nef.header.kn_number:#x}" if nef.header.kn_number else ""
        message = f"encrypted (mode: {model.encryption}{bound}); its commands cannot be checked"
        yield Finding("note", message, model.id)


def _port_faults(model: Model) -> Iterator[str]:
    for role, tensors in (("input", model.inputs), ("output", model.outputs)):
        if not tensors:
            yield f"it has no {role}"
        ordered = sorted(tensors, key=lambda tensor: (tensor.segment, tensor.address))
        for first, second in pairwise(ordered):
            if first.segment == second.segment and second.address < first.address + first.size:
                yield f"{role} {first.index} overlaps {role} {second.index}"


def _legacy_faults(model: Model) -> Iterator[str]:
    """Where setup.bin contradicts the model's record in fw_info.bin."""
    chip = find_chip(model.target)
    header = legacy.parse_header(model.setup, chip)
    for name, prefix in legacy.HEADER_PREFIXES.items():
        segment, size = model.segments[name], header[prefix + "_size"]
        if size > segment.size or (name in STORED and segment.size > size + -size % 16):
            yield f"setup.bin gives the {name} segment {size} bytes, fw_info.bin {segment.size}"
        address = header[prefix + "_start"]
        if chip.absolute_addresses and size and address != segment.address:
            yield f"setup.bin has the {name} at {address:#x}, fw_info.bin at {segment.address:#x}"


def _legacy_warnings(model: Model) -> Iterator[str]:
    chip = find_chip(model.target)
    version = legacy.parse_header(model.setup, chip)["version"]
    if version != 1:
        yield f"setup.bin has version {version}; only version 1 is known"
    if chip.legacy_knots and model.cpu_knots:
        kinds = {offset: node["kind"] for offset, node in legacy.walk_nodes(model.setup, chip)}
        for offset, kind in kinds.items():
            if kind == CPU and kinds.get(offset + _CPU_NODE_BYTES) != START:
                yield (
                    f"the CPU node at {offset:#x} is not {_CPU_NODE_BYTES} bytes followed by "
                    "a start node, as the firmware expects"
                )


def _firmware_faults(model: Model) -> Iterator[str]:
    chip = find_chip(model.target)
    if chip.legacy_only and model.generation != "legacy":
        yield f"the {chip.name} firmware reads only the legacy setup.bin"
    if 0 < chip.max_inputs < len(model.inputs):
        yield f"it has {len(model.inputs)} inputs; the firmware takes {chip.max_inputs}"
    if 0 < chip.max_tensors < len(model.inputs) + len(model.outputs):
        yield f"it has more than the {chip.max_tensors} inputs and outputs that the firmware takes"
    for tensor in model.inputs if chip.plain_inputs else ():
        if len(tensor.shape) != 4 or len(tensor.radix) > 1:
            yield f"input {tensor.index}: the firmware needs four axes and a single scale"
