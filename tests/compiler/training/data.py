"""A small compiled classifier, and stripes of three directions to teach it."""

from functools import cache

import numpy as np
from PIL import Image

from kneron_mdl import compiler
from kneron_mdl import graph as g

CLASSES = ("across", "checked", "down")


def pictures(count, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    y, x = np.mgrid[:12, :12]
    stripes = np.stack([y % 2, (x + y) % 2, x % 2])[labels, :, :, None]
    pixels = (
        128
        + (stripes - 0.5) * rng.uniform(50, 120, (count, 1, 1, 1))
        + rng.normal(0, 20, (count, 12, 12, 3))
    )
    return pixels.clip(0, 255).astype(np.uint8), labels


def inputs(count, seed=0):
    pixels, labels = pictures(count, seed)
    return (pixels.transpose(0, 3, 1, 2) / 128 - 1).astype(np.float32), labels


def write_folder(folder, count=60):
    for index, (pixels, label) in enumerate(zip(*pictures(count), strict=True)):
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / CLASSES[label] / f"{index}.png")
    return folder


def network(seed=0, outputs=("y",)):
    """Every kind of layer that can learn or pass gradients on."""
    rng = np.random.default_rng(seed)

    def weights(*shape):
        return rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32)

    relu6 = g.FloatFinish(low=np.zeros(8, "f4"), high=np.full(8, 6, "f4"))
    leaky = g.FloatFinish(slope=np.full(8, 0.1, "f4"))
    layers = [
        g.Conv("a", ("x",), ("a",), weights(8, 3, 3, 3), relu6, pads=(1, 1, 1, 1)),
        g.MaxPool("b", ("a",), ("b",), (2, 2), (2, 2)),
        g.Conv("c", ("b",), ("c",), weights(8, 1, 3, 3), leaky, pads=(1, 1, 1, 1), groups=8),
        g.Add("d", ("b", "c"), ("d",), g.FloatFinish()),
        g.Operator("e", ("d",), ("e",), "Upsample", {"mode": "nearest"}),
        g.Slice("f", ("a",), ("f",), 0, 4),
        g.Concat("h", ("e", "f"), ("h",)),
        g.Conv("i", ("h",), ("i",), weights(32, 12, 1, 1), g.FloatFinish(low=np.zeros(32, "f4"))),
        g.Pass("j", ("i",), ("j",), g.FloatFinish(global_average=True)),
        g.Dense("y", ("j",), ("y",), weights(5, 32), g.FloatFinish()),
    ]
    return g.build_graph(
        {"x": g.Value((1, 3, 12, 12))}, layers, outputs, {"e": g.Value((1, 8, 12, 12))}
    )


@cache
def compiled(seed=0, outputs=("y",)):
    return compiler.compile_model(network(seed, outputs), inputs(30)[0], model_id=7).nef
