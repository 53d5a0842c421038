"""Face detection, then five landmarks on each face, as a pipeline.

    python examples/face_pipeline.py models_520.nef PICTURE...

The file is the vendor's `ssd_fd_lm` for the KL520: model 32 finds faces, and model 5 their
landmarks. While one picture's faces get their landmarks, the next picture is being searched.
"""

import argparse
import sys

import numpy as np

import kneron_mdl as km
from kneron_mdl import dram_formats
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.postprocess import Detections, Detector
from kneron_mdl.runtime import Pipeline

DETECTOR_ID, LANDMARKS_ID = 32, 5
WHOLE_PICTURE = Preprocessing(resize="corner")


def find_faces(session: km.Session, picture: np.ndarray) -> tuple[np.ndarray, Detections]:
    where = dram_formats.geometry(picture, session.inputs[0].stored, WHOLE_PICTURE)
    outputs = session.run_pictures(picture, preprocessing=WHOLE_PICTURE)
    return picture, Detector("ssd")(outputs, where)


def add_landmarks(session: km.Session, picture: np.ndarray, detections: Detections) -> list[tuple]:
    faces = []
    for box, score, _ in detections:
        left, top, right, bottom = np.rint(box).astype(int).tolist()
        if right > left and bottom > top:
            crop = Preprocessing(crop=(left, top, right - left, bottom - top))
            offsets = session.run_pictures(picture, preprocessing=crop)[1].reshape(5, 2)
            # The model gives (x, y) in pixels of its own input, counted from the centre.
            shares = offsets / session.inputs[0].shape[-1] + 0.5
            points = np.rint((left, top) + shares * (right - left, bottom - top)).astype(int)
            faces.append(((left, top, right, bottom), score, points.tolist()))
    return faces


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nef")
    parser.add_argument("pictures", nargs="+")
    arguments = parser.parse_args()

    nef = km.load(arguments.nef)
    with km.Session(nef, DETECTOR_ID) as detector, km.Session(nef, LANDMARKS_ID) as landmarks:
        stages = [
            dram_formats.read_picture,
            lambda picture: find_faces(detector, picture),
            lambda found: add_landmarks(landmarks, *found),
        ]
        with Pipeline(stages) as pipeline:
            for outcome in pipeline.map(arguments.pictures):
                name = arguments.pictures[outcome.index]
                if outcome.error is not None:
                    print(f"skipped: {outcome.error}", file=sys.stderr)
                for box, score, points in outcome.value or ():
                    print(f"{name}: face {box}, score {score:.3f}, landmarks {points}")


if __name__ == "__main__":
    try:
        main()
    except km.Error as error:
        sys.exit(f"Error: {error}")
