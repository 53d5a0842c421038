"""What `compile` and `check` report, as JSON values and as text."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kneron_mdl._support.notices import printable
from kneron_mdl._support.text import shape_text, table
from kneron_mdl.graph import Graph, Value
from kneron_mdl.npu_sim.estimate import estimate_model
from kneron_mdl.parser import Model, load
from kneron_mdl.reports.estimates import speed

if TYPE_CHECKING:
    from kneron_mdl.compiler.compiling import Compilation, ModelCheck

Report = dict[str, Any]

FORMAT_VERSION = 1
_NAMES_SHOWN, _APPROXIMATIONS_SHOWN = 3, 5


def describe_check(result: "ModelCheck") -> Report:
    """The JSON of `check`."""
    return {
        "version": FORMAT_VERSION,
        "nodes": [dataclasses.asdict(verdict) for verdict in result.verdicts],
        "compiles": not result.problem,
        "problem": result.problem,
        "cut": [verdict.name for verdict in result.cut],
    }


def check_text(result: "ModelCheck") -> str:
    """A table of the nodes, and whether the model compiles."""
    rows = [(v.name, v.op_type, v.place, v.reason) for v in result.verdicts]
    counts = Counter(verdict.place for verdict in result.verdicts)
    tail = f", without its host-only tail of {len(result.cut)} operator(s)" if result.cut else ""
    outcome = f"compiles{tail}"
    if result.problem:
        outcome = printable(f"does not compile as a whole: {result.problem}")
    return (
        f"{table([('Node', 'Operator', 'Runs on', 'Why'), *rows])}\n\n"
        f"{counts['npu']} on the NPU, {counts['knot']} in the firmware, "
        f"{counts['host']} on the host.\nThe model {outcome}."
    )


def describe(result: "Compilation", path: Path) -> Report:
    """The JSON of `compile`."""
    return {
        "version": FORMAT_VERSION,
        "file": str(path),
        "target": result.target,
        "file_bytes": len(result.nef),
        "dram_bytes": result.dram_bytes,
        "models": [_model(result, each) for each in load(result.nef, verify=False).models],
    }


def _model(result: "Compilation", compiled: Model) -> Report:
    model, code = result.models[compiled.id], result.code[compiled.id]
    graph = model.graph
    return {
        **dataclasses.asdict(code),
        "traffic_bytes": code.traffic_bytes,
        "milliseconds": estimate_model(compiled, layers=False).milliseconds,
        "input": _tensor(graph.inputs[0], graph.values[graph.inputs[0]]),
        "outputs": [
            {
                **_tensor(name, graph.values[name]),
                "feeds": model.feeds[i],
                "snr": model.output_snr(i),
                "varying_snr": model.output_noise(i).varying_snr,
            }
            for i, name in enumerate(graph.outputs)
        ],
        "calibration_samples": model.samples,
        "preprocessing": model.preprocessing and dataclasses.asdict(model.preprocessing),
        "normalization": model.normalization,
        "cut": [dataclasses.asdict(verdict) for verdict in model.cut],
        "approximations": [dataclasses.asdict(each) for each in model.approximations],
        "inexact": [dataclasses.asdict(verdict) for verdict in model.inexact],
        "multiply_accumulates": _multiply_accumulates(graph),
        "source_multiply_accumulates": _multiply_accumulates(model.float_graph),
        "layers": [dataclasses.asdict(layer) for layer in model.noise],
        "worst_layers": [dataclasses.asdict(layer) for layer in model.worst_layers()],
    }


def _multiply_accumulates(graph: Graph) -> int:
    return sum(x.multiply_accumulates([graph.values[n] for n in x.inputs]) for x in graph.layers)


def _tensor(name: str, value: Value) -> Report:
    return {"name": name, "shape": value.shape, "scale": value.scale[0], "radix": value.radix[0]}


def text(report: Report, every_layer: bool) -> str:
    """What `compile` prints for a result of `describe`."""
    lines = [line for model in report["models"] for line in _model_lines(model, every_layer)]
    sizes = f"{_size(report['file_bytes'])}; it takes {_size(report['dram_bytes'])} on the device"
    lines.append(printable(f"Wrote {report['file']} ({sizes})."))
    lines.append("Compiled files are confirmed in the simulator only, not on a board.")
    return "\n".join(lines)


def _model_lines(model: Report, every_layer: bool) -> Iterator[str]:
    yield f"Model {model['id']}, calibrated with {model['calibration_samples']} input(s)"
    yield table(list(_facts(model)), indent=2)
    if model["cut"]:
        yield "Cut off, for your application to do:"
        yield table([(x["name"], x["op_type"], x["reason"]) for x in model["cut"]], indent=2)
    yield from _approximation_lines(model, every_layer)
    yield "Signal-to-noise ratio" + (":" if every_layer else " of the layers that lose most:")
    rows = [
        (x["name"], x["kind"], shape_text(x["shape"]), f"{x['own_snr']} dB", f"{x['snr']} dB")
        for x in model["layers" if every_layer else "worst_layers"]
    ]
    yield table([("Layer", "Kind", "Shape", "Alone", "So far"), *rows], indent=2)
    yield from _inferred_lines(model["inferred"], every_layer)
    yield ""


def _approximation_lines(model: Report, every_layer: bool) -> Iterator[str]:
    if each := model["approximations"]:
        kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(x["kind"] for x in each).items())
        before, after = model["source_multiply_accumulates"], model["multiply_accumulates"]
        yield printable(
            f"Approximated with ramps: {kinds}. The multiply-accumulates grow from {before:,} to "
            f"{after:,}; --ramp-snr trades accuracy for speed."
        )
        if not every_layer and len(each) > _APPROXIMATIONS_SHOWN:
            yield "Those that cost the outputs most (--layers lists all):"
            each = sorted(each, key=lambda x: x["output_snr"])[:_APPROXIMATIONS_SHOWN]
        head = ("Node", "Kind", "Ramps", "Own result", "Outputs", "Multiply-accumulates")
        rows = [
            (
                *(x["name"], x["kind"], str(x["ramps"])),
                *(f"{x['snr']} dB", f"{x['output_snr']} dB", f"{x['multiply_accumulates']:+,}"),
            )
            for x in each
        ]
        yield table([head, *rows], indent=2)
    if model["inexact"]:
        yield "Not exact on the chip:"
        rows = [(x["name"], x["op_type"], x["reason"]) for x in model["inexact"]]
        yield table(rows, indent=2)


def _facts(model: Report) -> Iterator[tuple[str, str]]:
    source, limit = model["input"], 2.0 ** (7 - model["input"]["radix"])
    yield (
        "Input",
        f"{shape_text(source['shape'])}, radix {source['radix']} (-{limit:g} to {limit:g})",
    )
    if options := model["preprocessing"]:
        flags = (
            f"--{key.replace('_', '-')} {options[key]}"
            for key in ("image_format", "resize", "normalize")
        )
        yield "Pictures", f"run with {' '.join(flags)}"
    if model["normalization"]:
        yield "Folded in", model["normalization"]
    for index, output in enumerate(model["outputs"]):
        feeds, varying = ", ".join(output["feeds"]), output["varying_snr"]
        ratios = f"{output['snr']} dB" + ("" if varying is None else f", {varying} in what varies")
        yield (
            f"Output {index}",
            f"{shape_text(output['shape'])} for {feeds}; signal-to-noise {ratios}",
        )
    parts = (("weights", "weight"), ("commands", "command"), ("work buffer", "work"))
    yield "Memory", ", ".join(f"{name} {_size(model[f'{key}_bytes'])}" for name, key in parts)
    yield "DRAM traffic", f"{_size(model['traffic_bytes'])} an inference"
    yield "Time on the NPU", speed(model["milliseconds"])


def _inferred_lines(uses: list[Report], every_layer: bool) -> Iterator[str]:
    layers: dict[str, dict[str, None]] = {}
    for use in uses:
        layers.setdefault(use["form"], {})[use["layer"]] = None
    if layers:
        yield "Forms that no vendor stream proves, so that their meaning is inferred:"
    for form, names in layers.items():
        shown = list(names)[: None if every_layer else _NAMES_SHOWN]
        more = f" and {len(names) - len(shown)} more (--layers)" if len(shown) < len(names) else ""
        yield printable(f"  {form}: {', '.join(shown)}{more}")


def _size(count: int) -> str:
    return f"{count / 2**20:.1f} MiB" if count >= 1 << 20 else f"{count / 1024:.1f} KiB"
