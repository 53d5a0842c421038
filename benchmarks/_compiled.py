"""Networks compiled by us, for timing. They are kept in a folder, as compiling takes minutes."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from _zoo import NETWORKS, ZOO, ZooNetwork

from kneron_mdl import compiler
from kneron_mdl.compiler import importing
from kneron_mdl.compiler.export.float_graph import to_onnx
from kneron_mdl.compiler.float_layers import Curve, Product
from kneron_mdl.compiler.trimming import trim

CALIBRATION_PICTURES = 8  # the time of a run hardly depends on how good the ranges are
_IMAGENET = ZooNetwork("", (224, 224), (123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
_BUILT = {
    "resnet18": _IMAGENET,
    "efficientnet_lite0": _IMAGENET,
    "tiny_yolo_320": replace(_IMAGENET, size=(320, 320)),
    "tiny_yolo_640": replace(_IMAGENET, size=(640, 640)),
}
PICTURE_NETWORKS = {**_BUILT, **{name: each for name, each in NETWORKS.items() if each.size}}


def source(name: str, folder: Path) -> Path:
    """The ONNX or TFLite file of a network."""
    network, path = PICTURE_NETWORKS[name], folder / f"{name}.onnx"
    if name not in _BUILT:
        return ZOO / network.file
    if not path.exists():
        import _networks

        if name == "resnet18":
            module = _networks.resnet(name)
        elif name == "efficientnet_lite0":
            module = _networks.efficientnet_lite0()
        else:
            module = _networks.tiny_yolo(network.inputs("calibration")[:2])
        _networks.export(module, network.size[0], path)
    return path


class Compiled(NamedTuple):
    nef: Path
    sources: list[Path]  # as ONNX: the part that the NEF stands for, and the file if it is one
    is_composed: bool  # the chip builds curves or products from ramps


def compiled(name: str, target: str, folder: Path) -> Compiled:
    network, nef = PICTURE_NETWORKS[name], folder / f"{name}_{target}.nef"
    folder.mkdir(parents=True, exist_ok=True)
    parts = [folder / f"{name}_{kind}.onnx" for kind in ("plain", "composed")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not nef.exists():
            calibration = network.inputs("calibration")[:CALIBRATION_PICTURES]
            options = compiler.CompileOptions(input_shapes=network.shape)
            model = source(name, folder)
            nef.write_bytes(compiler.compile_model(model, calibration, options, target=target).nef)
        if not any(path.exists() for path in parts):
            imported = importing.read_for_chip(source(name, folder), network.shape)
            graph = trim(imported).graph
            is_composed = any(isinstance(layer, Curve | Product) for layer in graph.layers)
            parts[is_composed].write_bytes(to_onnx(graph).SerializeToString())
    is_composed, original = parts[1].exists(), source(name, folder)
    return Compiled(
        nef, [parts[is_composed], *[original] * (original.suffix == ".onnx")], is_composed
    )
