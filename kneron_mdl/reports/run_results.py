"""What `run` shows of a model's outputs, as JSON values and as text."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.notices import printable
from kneron_mdl.analysis.running import real_values
from kneron_mdl.data.class_names import label_of
from kneron_mdl.dram_formats.fixed_point import step_size
from kneron_mdl.postprocess.classes import is_vector, probabilities, top_classes
from kneron_mdl.runtime.tensor_info import TensorInfo

if TYPE_CHECKING:
    from kneron_mdl.postprocess import Detections

WHOLE_IN_TEXT = 32
WHOLE_IN_JSON = 4096


class ResultFormat(NamedTuple):
    """How outputs are shown."""

    raw: bool
    softmax: bool
    float32_softmax: bool
    top: int | None
    labels: Sequence[str]

    def describe(self, info: TensorInfo, stored: np.ndarray) -> dict[str, Any]:
        """One output of one sample."""
        shown = stored if self.raw else real_values(info, stored)
        entry: dict[str, Any] = {"index": info.index, "name": info.name, "shape": shown.shape}
        entry["dtype"] = shown.dtype.name
        if shown.dtype.kind not in "fiub" or not shown.size:
            return entry
        with np.errstate(all="ignore"):
            entry |= {"min": shown.min().item(), "max": shown.max().item()}
            entry["mean"] = float(shown.mean(dtype=np.float64))
            if shown.size <= WHOLE_IN_JSON:
                entry["values"] = shown.ravel().tolist()
            if is_vector(shown.shape):
                entry["top"] = self._top(info, _exact_values(info, stored).ravel(), shown.ravel())
        return entry

    def _top(self, info: TensorInfo, real: np.ndarray, shown: np.ndarray) -> list[dict[str, Any]]:
        step = step_size(info.stored) if info.stored else 0.0
        chances = probabilities(real, self.float32_softmax, step) if self.softmax else None
        rows = []
        for index, _ in top_classes(real, self.top or 5):
            row = {"class": index, "value": shown[index].item(), **self._label(index)}
            rows.append(row if chances is None else row | {"probability": float(chances[index])})
        return rows

    def describe_boxes(self, found: "Detections") -> list[dict[str, Any]]:
        """One entry for each box."""
        return [
            {"class": index, **self._label(index), "score": score, "box": box}
            for box, score, index in found
        ]

    def _label(self, index: int) -> dict[str, str]:
        return {"label": label_of(index, self.labels)} if self.labels else {}

    def lines(self, result: dict[str, Any]) -> Iterator[str]:
        """A result, which has `boxes` or `outputs`, as text."""
        if "boxes" in result:
            yield f"{len(result['boxes'])} box(es), as (x1, y1, x2, y2)"
            yield from (f"  {_box_text(row)}" for row in result["boxes"])
            return
        for entry in result["outputs"]:
            is_named = entry["name"] not in ("", f"output_{entry['index']}")
            name = f" {printable(entry['name'])}" if is_named else ""
            yield f"Output {entry['index']}{name}: {entry['dtype']} {entry['shape']}"
            is_small = 0 < math.prod(entry["shape"]) <= WHOLE_IN_TEXT
            if is_small and "values" in entry:
                yield "  " + ", ".join(map(_number, entry["values"]))
            if self._holds_classes(entry, result) and (not is_small or self._asks_for_classes):
                yield from (f"  {_class_text(row)}" for row in entry["top"])
            elif not is_small and "mean" in entry:
                yield "  " + _summary(entry)

    def one_line(self, result: dict[str, Any]) -> str:
        """A result in brief, for a frame of a video."""
        if "boxes" in result:
            return "; ".join(map(_box_text, result["boxes"])) or "no boxes"
        return "; ".join(
            _class_text(entry["top"][0]) if self._holds_classes(entry, result) else _summary(entry)
            for entry in result["outputs"]
        )

    @property
    def _asks_for_classes(self) -> bool:
        return bool(self.labels or self.softmax or self.top)

    def _holds_classes(self, entry: dict[str, Any], result: dict[str, Any]) -> bool:
        """A vector beside other outputs is more often landmarks or anchors' scores."""
        return "top" in entry and (self._asks_for_classes or len(result["outputs"]) == 1)


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity; a float model can give both."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _exact_values(info: TensorInfo, stored: np.ndarray) -> np.ndarray:
    """In float64, as the vendor's Python examples dequantise before a softmax."""
    if info.stored is None or stored.dtype.kind == "f":
        return stored.astype(np.float64)
    return stored / dram_formats.factor(info.stored).astype(np.float64)


def _number(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _summary(entry: dict[str, Any]) -> str:
    parts = {key: f"{key} {_number(entry[key])}" for key in ("min", "max", "mean") if key in entry}
    if "top" in entry:
        parts["max"] += f" at {entry['top'][0]['class']}"
    return ", ".join(parts.values())


def _class_text(row: dict[str, Any]) -> str:
    score = f"{row['probability']:.6f}" if "probability" in row else _number(row["value"])
    return f"class {row['class']}: {score}  {printable(row.get('label', ''))}".rstrip()


def _box_text(row: dict[str, Any]) -> str:
    corners = ", ".join(f"{value:.0f}" for value in row["box"])
    label = printable(row.get("label", ""))
    return f"class {row['class']}: {row['score']:.6f} ({corners})  {label}".rstrip()
