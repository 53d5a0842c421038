"""Boxes and their captions on a picture."""

import colorsys
from collections.abc import Sequence

import numpy as np

from kneron_mdl._support.notices import printable
from kneron_mdl.data.class_names import label_of
from kneron_mdl.dram_formats.frames import Frame, as_rgb
from kneron_mdl.postprocess.boxes import Detections

_GOLDEN_RATIO = 0.618  # steps of this size round the colour wheel keep neighbours apart


def draw_boxes(
    picture: np.ndarray | Frame, found: Detections, labels: Sequence[str] = ()
) -> np.ndarray:
    """A copy of the picture, as RGB, with each box, its class and its score."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.fromarray(picture.to_rgb() if isinstance(picture, Frame) else as_rgb(picture))
    pen = ImageDraw.Draw(image)
    line = max(round(max(image.size) / 320), 1)
    font = ImageFont.load_default(6 + 5 * line)
    for (left, top, right, bottom), score, index in reversed(list(found)):
        hue = (index * _GOLDEN_RATIO + 0.7) % 1
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.7, 1))
        pen.rectangle((left, top, right, bottom), outline=colour, width=line)
        caption = f"{printable(label_of(index, labels)[:40]) or f'class {index}'}: {score:.0%}"
        _, _, width, height = pen.textbbox((0, 0), caption, font)
        width, height = width + 2 * line, height + line
        left, top = max(min(left, image.width - width), 0), max(top - height, 0)
        pen.rectangle((left, top, left + width, top + height), fill=colour)
        pen.text((left + line, top), caption, fill="black", font=font)
    return np.array(image)
