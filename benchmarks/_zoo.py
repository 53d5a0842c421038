"""The trained networks in ../shared/zoo: their inputs, and the boxes of the COCO detectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from _timing import CORPUS
from PIL import Image

from kneron_mdl.postprocess import softmax
from kneron_mdl.postprocess.boxes import Detections, iou, nms

ZOO = CORPUS.parent / "zoo"
FACES = ("kl520_ssd_fd_lm/a_woman_640x480.bmp", "kl520_kungbill/man.bmp")

# From a detector's outputs for one picture to every place's corners and its score for each class.
Decoder = Callable[[Sequence[np.ndarray]], tuple[np.ndarray, np.ndarray]]


def _cells(size: int, strides: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The column and row of each cell of each grid, and its stride."""
    grids = [np.indices((size // stride,) * 2).reshape(2, -1).T[:, ::-1] for stride in strides]
    return np.vstack(grids), np.repeat(strides, [len(grid) for grid in grids])[:, None]


def _corners(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _yolox(outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    rows, (cells, strides) = outputs[0][0], _cells(416, (8, 16, 32))
    boxes = _corners((rows[:, :2] + cells) * strides, np.exp(rows[:, 2:4]) * strides)
    return boxes, rows[:, 4:5] * rows[:, 5:]


def _fastestdet(outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    rows, (cells, strides) = outputs[0].reshape(85, -1).T, _cells(352, (16,))
    boxes = _corners((np.tanh(rows[:, 1:3]) + cells) * strides, 352 / (1 + np.exp(-rows[:, 3:5])))
    return boxes, rows[:, :1] ** 0.6 * rows[:, 5:] ** 0.4


def _nanodet(outputs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    cells, strides = _cells(320, (8, 16, 32))
    sides = (
        softmax(np.vstack(outputs[3:]).reshape(-1, 8)).reshape(-1, 4, 8) @ np.arange(8) * strides
    )
    centres = (cells + 0.5) * strides
    return np.hstack([centres - sides[:, :2], centres + sides[:, 2:]]), np.vstack(outputs[:3])


def boxes_found(
    decode: Decoder, exact: Sequence[np.ndarray], got: Sequence[np.ndarray]
) -> np.ndarray:
    """For each box that the float model scores 0.4, whether `got` has it with a score of 0.2."""

    def detect(outputs: Sequence[np.ndarray], least: float) -> Detections:
        boxes, scores = decode(outputs)
        kept = scores.max(axis=1) >= least
        return nms(Detections(boxes[kept], scores[kept].max(axis=1), scores[kept].argmax(axis=1)))

    wanted, found = detect(exact, 0.4), detect(got, 0.2)
    alike = wanted.classes[:, None] == found.classes
    return (alike & (iou(wanted.boxes, found.boxes) > 0.5)).any(axis=1)


@dataclass(frozen=True)
class ZooNetwork:
    """A file, and how its inputs are made: `(pixel - mean) / std` of pictures of a `subject`."""

    file: str
    size: tuple[int, int] | None = None  # columns and rows; None for a .npy beside the file
    mean: float | tuple[float, ...] = 0
    std: float | tuple[float, ...] = 1
    bgr: bool = False
    subject: str = "anything"  # or "faces", or "text"
    shape: tuple[int, ...] | None = None  # where the file leaves it open
    decode: Decoder | None = None
    least_correlation: float = 0.95
    released_products: int | None = None  # multiply-accumulates in the KL520 NEF of release da6ce93

    def inputs(self, part: str) -> np.ndarray:
        """The "calibration" or the "test" inputs, channels first if they are pictures."""
        if self.size is None:
            return np.array_split(np.load((ZOO / self.file).with_suffix(".npy")), 2)[part == "test"]
        pictures = (x.resize(self.size, Image.Resampling.BILINEAR) for x in self._pictures(part))
        pixels = np.stack([np.asarray(picture) for picture in pictures])
        pixels = pixels[..., ::-1] if self.bgr else pixels
        return (
            ((pixels - np.float32(self.mean)) / np.float32(self.std)).transpose(0, 3, 1, 2).copy()
        )

    def _pictures(self, part: str) -> list[Image.Image]:
        paths = sorted((ZOO / "pictures" / part).iterdir())
        pictures = [Image.open(path).convert("RGB") for path in paths]
        random = np.random.default_rng(part == "test")
        if self.subject == "faces":
            faces = [Image.open(CORPUS / name).convert("RGB") for name in FACES]
            for number in range(0, len(pictures), 2):
                face = faces[number // 2 % 2]
                cuts = random.uniform(0, 0.2, 4) * np.tile(face.size, 2)
                pictures[number] = face.crop((*cuts[:2], *(face.size - cuts[2:])))
        if self.subject == "text":
            from skimage.data import page

            sheet = Image.fromarray(page()).convert("RGB")
            for number in range(len(pictures)):
                left, top = random.uniform(0, 384 - 96), random.uniform(0, 191 - 24)
                line = sheet.crop((left, top, left + 96, top + 24))
                pictures[number] = line.rotate(180 * (number % 2))
        return pictures


NETWORKS = {
    network.file.partition(".")[0]: network
    for network in (
        ZooNetwork("yolox_nano.onnx", (416, 416), bgr=True, decode=_yolox, least_correlation=0.9),
        ZooNetwork("fastestdet.onnx", (352, 352), 0, 255, True, decode=_fastestdet),
        ZooNetwork(
            "nanodet.onnx",
            (320, 320),
            (103.53, 116.28, 123.675),
            (57.375, 57.12, 58.395),
            True,
            decode=_nanodet,
        ),
        ZooNetwork("deeplabv3.tflite", (513, 513), 128, 128),
        ZooNetwork("selfie_segmentation.tflite", (256, 256), 0, 255, subject="faces"),
        ZooNetwork(
            "text_direction.onnx", (192, 48), 127.5, 127.5, subject="text", shape=(1, 3, 48, 192)
        ),
        ZooNetwork("keyword_spotting.tflite"),
        ZooNetwork("anomaly_detection.tflite", released_products=269_952),
        ZooNetwork("wake_words.tflite", (96, 96), 0, 255, released_products=7_489_664),
        ZooNetwork("mobilenet_v1.tflite", (160, 160), 128, 128, released_products=76_525_312),
        ZooNetwork(
            "yunet.onnx", (320, 320), bgr=True, subject="faces", released_products=135_598_400
        ),
        ZooNetwork(
            "blazeface.tflite",
            (128, 128),
            127.5,
            127.5,
            subject="faces",
            released_products=44_277_760,
        ),
    )
}
