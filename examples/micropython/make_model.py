"""Write model.nef and input.bin for classify.py, and print the host's top classes.

python make_model.py FOLDER

The model has random weights: a convolution, an upsample that the CPU does, and a classifier.
"""

import sys
from pathlib import Path

import numpy as np

import kneron_mdl as km
from kneron_mdl import dram_formats
from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.graph import Conv, FixedFinish, Graph, Layer, Operator, Value

SHAPES = {
    "picture": (1, 3, 3, 3),
    "features": (1, 8, 3, 3),
    "grown": (1, 8, 6, 6),
    "scores": (1, 10, 1, 1),
}


def convolution(rng: np.random.Generator, source: str, result: str, size: int, pad: int) -> Layer:
    outputs = SHAPES[result][1]
    weights = rng.integers(-60, 61, (outputs, SHAPES[source][1], size, size), np.int8)
    finish = FixedFinish.neutral(outputs)
    layer = Conv(result, (source,), (result,), weights, finish, pads=(pad,) * 4)
    return codegen.fit_layer(layer, SHAPES[source])


def main(folder: Path) -> None:
    rng = np.random.default_rng(1)
    layers = (
        convolution(rng, "picture", "features", size=3, pad=1),
        Operator("grown", ("features",), ("grown",), "Resize", {"mode": "nearest"}),
        convolution(rng, "grown", "scores", size=6, pad=0),
    )
    values = {name: Value(shape, "int8", (1.0,), (7,)) for name, shape in SHAPES.items()}
    values["scores"] = Value(SHAPES["scores"], "int8", (1.3,), (2,))
    nef = codegen.generate({1: Graph(("picture",), ("scores",), layers, values)}).nef

    picture = rng.uniform(-1, 1, SHAPES["picture"]).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.nef").write_bytes(nef)
    stored = dram_formats.encode(picture, km.load(nef).models[0].inputs[0], "KL520")
    (folder / "input.bin").write_bytes(stored)

    with km.Session(nef) as session:
        scores = session.run(picture)[0].ravel()
    for number in np.argsort(-scores, kind="stable")[:5]:
        print(f"class {number}: {scores[number]:.6f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
