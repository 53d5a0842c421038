"""Draw BlazeFace's box and PFLD's 98 landmarks for each face, with two KL730 models.

    python examples/face_landmarks_730.py blazeface_pfld.nef PICTURE OUT.png

The file is `blazeface_pfld.nef` of github.com/Yiiden/AI-Fitness-Motivational-Coach. Both of its
models were calibrated on pixels from 0 to 1.
"""

import argparse
import sys

import numpy as np
from PIL import Image, ImageDraw

import kneron_mdl as km
from kneron_mdl import dram_formats
from kneron_mdl.postprocess import Detections, draw_boxes, nms

DETECTOR_ID, LANDMARKS_ID = 20009, 20010
ANCHOR_GRIDS = ((16, 2), (8, 6))  # cells along a side, and anchors in each cell
LEAST_SCORE = 0.6
CROP_SCALE = 1.2  # PFLD wants a square this much larger than BlazeFace's box


def square_input(session: km.Session, image: Image.Image, corner: tuple, side: int) -> np.ndarray:
    """A square of the picture as the model's input; black where it lies outside."""
    square = image.crop((*corner, corner[0] + side, corner[1] + side))
    resized = square.resize(session.inputs[0].shape[2:], Image.Resampling.BILINEAR)
    return np.asarray(resized, np.float32).transpose(2, 0, 1)[None] / 255


def anchor_centres() -> np.ndarray:
    """(x, y) of each of BlazeFace's anchors, as shares of its input."""
    grids = []
    for cells, count in ANCHOR_GRIDS:
        rows, columns = np.indices((cells, cells)).reshape(2, -1)
        grids.append((np.stack([columns, rows], axis=1) + 0.5).repeat(count, axis=0) / cells)
    return np.concatenate(grids)


def find_faces(session: km.Session, image: Image.Image) -> Detections:
    side = max(image.size)
    corner = ((image.width - side) // 2, (image.height - side) // 2)
    offsets, logits = session.run(square_input(session, image, corner, side))
    shares = offsets[0, :, :4] / session.inputs[0].shape[-1]
    centres, sizes = corner + (anchor_centres() + shares[:, :2]) * side, shares[:, 2:] * side
    boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], axis=1)
    scores = 1 / (1 + np.exp(-logits.ravel()))
    found = Detections(boxes, scores, np.zeros(len(scores), int))
    return nms(found.select((scores > LEAST_SCORE) & (sizes.min(axis=1) >= 1)), 0.3)


def find_landmarks(session: km.Session, image: Image.Image, box: list[float]) -> np.ndarray:
    left, top, right, bottom = box
    side = round(CROP_SCALE * max(right - left, bottom - top))
    corner = (round((left + right - side) / 2), round((top + bottom - side) / 2))
    _, shares = session.run(square_input(session, image, corner, side))
    return np.rint(corner + shares.reshape(-1, 2) * side).astype(int)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("nef", "picture", "out"):
        parser.add_argument(name)
    arguments = parser.parse_args()

    nef, picture = km.load(arguments.nef), dram_formats.read_picture(arguments.picture)
    image = Image.fromarray(picture)
    with km.Session(nef, DETECTOR_ID) as detector, km.Session(nef, LANDMARKS_ID) as landmarks:
        faces = find_faces(detector, image)
        drawing = Image.fromarray(draw_boxes(picture, faces, ["face"]))
        pen, radius = ImageDraw.Draw(drawing), max(max(image.size) // 400, 1)
        for box, score, _ in faces:
            points = find_landmarks(landmarks, image, box)
            for x, y in points.tolist():
                pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill="lime")
            corners = tuple(map(round, box))
            print(f"face {corners}, score {score:.3f}, pupils {points[96:].tolist()}")
    dram_formats.write_picture(arguments.out, np.asarray(drawing), [arguments.picture])


if __name__ == "__main__":
    try:
        main()
    except km.Error as error:
        sys.exit(f"Error: {error}")
