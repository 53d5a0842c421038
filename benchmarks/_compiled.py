"""Networks compiled by us, for timing. They are kept in a folder, as compiling takes minutes."""

import warnings
from dataclasses import replace
from pathlib import Path

from _zoo import NETWORKS, ZOO, ZooNetwork

from kneron_mdl import compiler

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


def compiled(name: str, target: str, folder: Path) -> Path:
    """The NEF of a network."""
    network, path = PICTURE_NETWORKS[name], folder / f"{name}_{target}.nef"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        calibration = network.inputs("calibration")[:CALIBRATION_PICTURES]
        options = compiler.CompileOptions(input_shapes=network.shape)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = compiler.compile_model(
                source(name, folder), calibration, options, target=target
            )
        path.write_bytes(result.nef)
    return path
