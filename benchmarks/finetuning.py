"""Fine-tunes the vendor's MobileNetV2 on Fashion-MNIST: accuracy and time.

Needs Debian's dataset-fashion-mnist. The data is by Xiao, Rasul and Vollgraf (Zalando Research).
"""

import gzip
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from _timing import CORPUS, report
from PIL import Image

import kneron_mdl as km
from kneron_mdl import dram_formats
from kneron_mdl.engines import open_engine
from kneron_mdl.graph import subgraph

DATA = Path("/usr/share/datasets/fashion-mnist")
NEF = CORPUS / "kl520_mobilenet" / "models_520.nef"
TRAINING, HELD_OUT = 1000, 2000


def write_pictures(folder: Path, part: str, count: int) -> tuple[list[Path], np.ndarray]:
    def read(kind: str, header: int) -> np.ndarray:
        data = gzip.decompress((DATA / f"{part}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)[:count]
    paths = [folder / str(label) / f"{index}.png" for index, label in enumerate(labels)]
    for path, image in zip(paths, images, strict=False):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return paths, labels.astype(np.int64)


def features(paths: list[Path]) -> torch.Tensor:
    """What the original model's dense layer reads."""
    model = km.load(NEF).models[0]
    graph = km.lift(model)
    engine = open_engine(subgraph(graph, graph.layers[:-1]))
    pictures = map(dram_formats.read_picture, paths)
    inputs = (dram_formats.preprocess(x, model.inputs[0], model.target) for x in pictures)
    return torch.tensor(np.stack([engine.run([x])[0].ravel() for x in inputs]), dtype=torch.float32)


def logistic_regression(x: torch.Tensor, y: np.ndarray, unseen: torch.Tensor) -> np.ndarray:
    """Classes from a converged L2-regularised fit (C = 1) on standardised features."""
    mean, deviation = x.mean(0), x.std(0).clamp(min=1e-6)
    layer = torch.nn.Linear(x.shape[1], 10)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        logits = layer((x - mean) / deviation)
        total = torch.nn.functional.cross_entropy(logits, torch.tensor(y), reduction="sum")
        total = total + layer.weight.square().sum() / 2
        total.backward()
        return total

    optimizer.step(loss)
    return layer((unseen - mean) / deviation).argmax(1).numpy()


def top_classes(nef: Path, paths: list[Path]) -> np.ndarray:
    with km.Session(nef) as session:
        return np.array([session.run_pictures(path)[0].argmax() for path in paths])


def main() -> bool:
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # PyTorch finishes starting up here
    finetune = km.finetune
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        paths, labels = write_pictures(folder / "train", "train", TRAINING)
        unseen, truth = write_pictures(folder / "test", "t10k", HELD_OUT)
        start = time.perf_counter()
        top_classes(NEF, paths)
        simulating = time.perf_counter() - start
        finetune(NEF, folder / "train").save(folder / "new.nef")
        training = time.perf_counter() - start - simulating
        ours = 100 * np.mean(top_classes(folder / "new.nef", unseen) == truth)
        peer = 100 * np.mean(
            logistic_regression(features(paths), labels, features(unseen)) == truth
        )
    print(f"Top-1 on {HELD_OUT} unseen pictures: NEF {ours:.1f}%, logistic regression {peer:.1f}%")
    print(f"{TRAINING} pictures: simulating {simulating:.1f} s, fine-tuning {training:.1f} s")
    close = report("points behind the logistic regression", peer - ours, 2)
    return report("fine-tuning / simulating once", training / simulating, 3) and close


if __name__ == "__main__":
    sys.exit(not main())
