"""How close the exports of the vendor's models come to the simulator, on real photographs."""

import sys
import warnings

import numpy as np
from _timing import CORPUS, report

import kneron_mdl as km
from kneron_mdl import compiler, dram_formats
from kneron_mdl.compiler._onnx import open_session


def flat(outputs: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([x.ravel() for x in outputs])


def cosines(model: km.Model, mode: str, photos: list[np.ndarray]) -> list[float]:
    tensor, session = model.inputs[0], km.Session(model)
    exported, found = open_session(compiler.export_onnx(model, mode)), []
    name = exported.get_inputs()[0].name
    for photo in photos:
        x = dram_formats.dequantize(dram_formats.preprocess(photo, tensor, model.target), tensor)
        a, b = flat(session.run(x)), flat(exported.run(None, {name: x}))
        found.append(float(a @ b / np.linalg.norm(a) / np.linalg.norm(b)))
    return found


def main() -> bool:
    warnings.simplefilter("ignore", km.KneronWarning)
    paths = sorted(path for kind in ("jpg", "bmp") for path in CORPUS.glob(f"*/*.{kind}"))
    photos = [dram_formats.read_picture(path) for path in paths]
    met = True
    for path in sorted(CORPUS.glob("*/*.nef")):
        for model in km.load(path).models:
            default, plain = (cosines(model, mode, photos) for mode in ("float", "plain"))
            name = f"{path.parent.name} {model.id}"
            print(f"{name}: {np.round(default, 4)}, --plain {np.round(plain, 4)}")
            met &= report(f"{name}, lowest cosine", min(default), 0.98, at_least=True)
    return met


if __name__ == "__main__":
    sys.exit(not main())
