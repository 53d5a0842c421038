"""How closely compiled networks follow their float originals, and how long compiling takes.

    python benchmarks/compiler_accuracy.py [CASE ...] [--photographs FOLDER] [--crops 200]

It needs two checkpoints from Hugging Face and the extra `benchmarks`, whose scikit-image and
scikit-learn only lend their photographs.
Calibration takes 32 crops of every second photograph. The test takes other crops, of all of them.
"""

import argparse
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import _networks
import numpy as np
import onnxruntime
from _timing import best_times, report

import kneron_mdl as km
from kneron_mdl import compiler, dram_formats
from kneron_mdl.postprocess import softmax

CALIBRATION_CROPS = 32


class Bench:
    def __init__(self, folder: Path, photographs: list[Path], count: int) -> None:
        self.folder, self.photographs, self.count = folder, photographs, count

    def crops(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Channels-last bytes for calibration and for the test."""
        calibration = _networks.crops(self.photographs[::2], CALIBRATION_CROPS, size, seed=1)
        return calibration, _networks.crops(self.photographs, self.count, size, seed=2)

    def resnet(self, name: str) -> Path:
        path = self.folder / f"{name}.onnx"
        return path if path.exists() else _networks.export(_networks.resnet(name), 224, path)

    def as_files(self, pictures: np.ndarray) -> Path:
        for number, picture in enumerate(pictures):
            dram_formats.write_picture(self.folder / "pictures" / f"{number}.png", picture)
        return self.folder / "pictures"


def normalized(pixels: np.ndarray) -> np.ndarray:
    x = (pixels / np.float32(255) - np.float32(_networks.IMAGENET_MEAN)) / np.float32(
        _networks.IMAGENET_STD
    )
    return x.transpose(0, 3, 1, 2).copy()


def run_float(path: Path, inputs: np.ndarray) -> list[np.ndarray]:
    session = onnxruntime.InferenceSession(path)
    runs = [session.run(None, {"image": x[None]}) for x in inputs]
    return [np.concatenate(results) for results in zip(*runs, strict=True)]


def run_compiled(path: Path, calibration: np.ndarray, inputs: np.ndarray) -> list[np.ndarray]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", km.KneronWarning)
        nef = compiler.compile_model(path, calibration).nef
    for warning in caught:
        print(f"{path.name} warns: {warning.message}")
    with km.Session(nef) as session:
        return session.run(inputs)


def correlation(name: str, got: np.ndarray, expected: np.ndarray) -> bool:
    each = [np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in zip(got, expected, strict=True)]
    what = f"{name}: mean correlation over {len(each)} crops (lowest {min(each):.3f})"
    return report(what, float(np.mean(each)), 0.95, at_least=True)


def classes(name: str, got: np.ndarray, expected: np.ndarray, target: float) -> bool:
    sure = softmax(expected).max(axis=1) > 0.5
    agrees = got.reshape(len(got), -1).argmax(axis=1) == expected.argmax(axis=1)
    what = f"{name}: top-1 agreement on the {sure.sum()} crops with a float probability over 0.5"
    return correlation(name, got, expected) & report(
        what, agrees[sure].mean(), target, at_least=True
    )


def classifier(name: str, target: float) -> Callable[[Bench], bool]:
    def measure(bench: Bench) -> bool:
        calibration, test = map(normalized, bench.crops(224))
        (got,) = run_compiled(bench.resnet(name), calibration, test)
        return classes(name, got, run_float(bench.resnet(name), test)[0], target)

    return measure


def from_pictures(bench: Bench) -> bool:
    """With the normalisation folded in, and the device's pre-processing."""
    calibration, test = bench.crops(224)
    device = dram_formats.Preprocessing(image_format="rgba8888")
    options = compiler.CompileOptions(
        preprocessing=device, mean=_networks.IMAGENET_MEAN, std=_networks.IMAGENET_STD
    )
    nef = compiler.compile_model(bench.resnet("resnet18"), bench.as_files(calibration), options).nef
    with km.Session(nef) as session:
        got = np.concatenate([session.run_pictures(x, preprocessing=device)[0] for x in test])
    (expected,) = run_float(bench.resnet("resnet18"), normalized(test))
    return classes("resnet18 from pictures", got, expected, 0.95)


def tflite(bench: Bench) -> bool:
    import _tflite

    path = _tflite.write_resnet(_networks.resnet("resnet18"), bench.folder / "resnet18.tflite")
    calibration, test = map(normalized, bench.crops(224))
    (got,) = run_compiled(path, calibration, test)
    expected = _tflite.run_litert(path, test.transpose(0, 2, 3, 1))
    return classes("resnet18 as TFLite, against LiteRT", got, expected, 0.95)


def detector(bench: Bench) -> bool:
    calibration, test = (x.transpose(0, 3, 1, 2) / np.float32(256) for x in bench.crops(416))
    path = _networks.export(_networks.tiny_yolo(calibration[:8]), 416, bench.folder / "yolo.onnx")
    pairs = zip(run_compiled(path, calibration, test), run_float(path, test), strict=True)
    met = [correlation(f"Tiny YOLOv3 shape, output {i}", *pair) for i, pair in enumerate(pairs)]
    return all(met)


def compile_time(bench: Bench) -> bool:
    """From the files to the NEF's bytes, against a warm session of ONNX Runtime."""
    pictures, path = bench.crops(224)[0], bench.resnet("resnet18")
    folder, inputs = bench.as_files(pictures), normalized(pictures)
    options = compiler.CompileOptions(mean=_networks.IMAGENET_MEAN, std=_networks.IMAGENET_STD)
    session = onnxruntime.InferenceSession(path)
    jobs = {
        "compile": lambda: compiler.compile_model(path, folder, options),
        "run": lambda: [session.run(None, {"image": x[None]}) for x in inputs],
    }
    times = best_times(jobs, rounds=3)
    what = f"resnet18: compiling ({times['compile']:.2f} s) over running the 32 pictures"
    return report(what, times["compile"] / times["run"], 30)


CASES = {
    "resnet18": classifier("resnet18", 0.95),
    "resnet50": classifier("resnet50", 0.90),
    "pictures": from_pictures,
    "tflite": tflite,
    "yolo": detector,
    "time": compile_time,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--photographs", type=Path, action="append", default=[], help="more JPEGs")
    parser.add_argument("--crops", type=int, default=200)
    arguments = parser.parse_args()
    photographs = _networks.photographs(arguments.photographs)
    if not photographs or not set(arguments.cases) <= CASES.keys():
        parser.error(f"expected some photographs, and cases among {', '.join(CASES)}")
    print(f"{len(photographs)} photographs")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), photographs, arguments.crops)
        met = [CASES[name](bench) for name in arguments.cases]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
