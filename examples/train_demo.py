"""Train the classifier that `kneron-mdl demo` runs, and compile it.

    python examples/train_demo.py [--data FOLDER] [--out FOLDER]

The data is Fashion-MNIST by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research, 2017,
MIT licence), as its four idx files; Debian's package dataset-fashion-mnist installs them. This
needs the extra `train`.
"""

import argparse
import gzip
import io
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import kneron_mdl as km
from kneron_mdl import compiler, dram_formats

LABELS = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"]
LABELS += ["Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
SIDE, BATCH = 28, 128


def load(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    def numbers(name: str, header_bytes: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    return numbers("images-idx3", 16).reshape(-1, SIDE, SIDE), numbers("labels-idx1", 8)


def device_inputs(pictures: np.ndarray) -> np.ndarray:
    """What the device's default pre-processing makes of grey pictures: RGB565, less 128."""
    kept_bits = np.array([0xF8, 0xFC, 0xF8], np.uint8)[:, None, None]
    return (pictures[:, None] & kept_bits).astype(np.float32) / 256 - 0.5


def new_network() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        ]

    return nn.Sequential(
        *block(3, 16),
        nn.MaxPool2d(2),
        *block(16, 32),
        nn.MaxPool2d(2),
        *block(32, 64),
        *block(64, 64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, len(LABELS)),
    )


def train(network: nn.Module, pictures: np.ndarray, labels: np.ndarray, epochs: int) -> None:
    steps = len(pictures) // BATCH
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=epochs * steps)
    for epoch in range(epochs):
        for batch in torch.randperm(len(pictures))[: steps * BATCH].view(steps, BATCH).numpy():
            scores = network(torch.from_numpy(device_inputs(pictures[batch])))
            loss = nn.functional.cross_entropy(scores, torch.from_numpy(labels[batch]).long())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1} of {epochs}: loss {loss.item():.3f}", flush=True)
    network.eval()


def as_onnx(network: nn.Module) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(network, (torch.zeros(1, 3, SIDE, SIDE),), file, dynamo=False)
    return file.getvalue()


def sheet(pictures: np.ndarray, labels: np.ndarray, count: int) -> Image.Image:
    """The first `count` pictures of each class side by side, a row for each class."""
    rows = [np.hstack(pictures[labels == label][:count]) for label in range(len(LABELS))]
    return Image.fromarray(np.vstack(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path("demo"))
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    pictures, labels = load(arguments.data, "train")
    held_out, answers = load(arguments.data, "t10k")

    torch.manual_seed(0)
    network = new_network()
    train(network, pictures, labels, arguments.epochs)
    onnx_bytes = as_onnx(network)
    result = compiler.compile_model(onnx_bytes, device_inputs(pictures[:256]))

    result.save(arguments.out / "fashion.nef")
    (arguments.out / "fashion.onnx").write_bytes(onnx_bytes)
    (arguments.out / "labels.txt").write_text("\n".join(LABELS) + "\n", encoding="utf-8")
    dram_formats.write_picture(arguments.out / "sample.png", np.dstack([held_out[0]] * 3))
    sheet(pictures, labels, 4).save(arguments.out / "calibration.png", optimize=True)
    sheet(held_out, answers, 10).save(arguments.out / "pictures.png", optimize=True)

    inputs = device_inputs(held_out)
    with torch.no_grad(), km.Session(result.nef) as session:
        in_float = torch.cat(
            [network(batch) for batch in torch.from_numpy(inputs).split(BATCH)]
        ).numpy()
        compiled = session.run(inputs)[0].reshape(len(inputs), -1)
    for name, scores in (("float", in_float), ("compiled", compiled)):
        right = np.mean(scores.argmax(axis=1) == answers)
        print(f"{name}: {right:.2%} of {len(answers)} test pictures")


if __name__ == "__main__":
    main()
