"""From a model's outputs to classes and boxes."""

from kneron_mdl.data.class_names import read_labels
from kneron_mdl.postprocess.boxes import Detections, iou, nms
from kneron_mdl.postprocess.classes import probabilities, softmax, top_classes
from kneron_mdl.postprocess.detector import DETECTORS, Detector
from kneron_mdl.postprocess.drawing import draw_boxes

__all__ = [
    "DETECTORS",
    "Detections",
    "Detector",
    "draw_boxes",
    "iou",
    "nms",
    "probabilities",
    "read_labels",
    "softmax",
    "top_classes",
]
