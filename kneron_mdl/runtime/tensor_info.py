"""What a session says about its inputs and outputs."""

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl.core.errors import InputError
from kneron_mdl.parser.model import Tensor

Key = int | str  # an index or a name

_AXES_FROM_OTHER = {"NHWC": (0, 2, 3, 1), "NCHW": (0, 3, 1, 2)}


@dataclass(frozen=True)
class TensorInfo:
    """One input or output, as the caller's arrays hold it. An unknown dimension is -1."""

    index: int
    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    layout: str | None = None  # "NCHW" or "NHWC" for four dimensions
    stored: Tensor | None = field(default=None, repr=False)  # how a compiled model keeps it
    transposed: bool = field(default=False, repr=False)  # `layout` is not the model's own
    source_name: str | None = field(default=None, repr=False)  # from a NEF's description

    @property
    def raw_dtype(self) -> str | None:
        """The type that `run_raw` uses; None for a source model."""
        return dram_formats.stored_dtype(self.stored).name if self.stored else None

    @property
    def scale(self) -> tuple[float, ...]:
        """One for the tensor, or one for each channel; none for a source model."""
        return self.stored.scale if self.stored else ()

    @property
    def radix(self) -> tuple[int, ...]:
        """A stored `q` stands for `q / (scale * 2**radix)`."""
        return self.stored.radix if self.stored else ()

    def with_layout(self, layout: str) -> "TensorInfo":
        """This tensor as a caller sees it who uses `layout`."""
        if not isinstance(layout, str) or layout.upper() not in _AXES_FROM_OTHER:
            raise InputError(f"unknown layout {layout!r}; choose NCHW or NHWC")
        layout = layout.upper()
        if self.layout is None:
            raise InputError(f"{self.name!r} has the shape {self.shape}, so it cannot be {layout}")
        if layout == self.layout:
            return self
        shape = tuple(self.shape[axis] for axis in _AXES_FROM_OTHER[layout])
        return dataclasses.replace(self, shape=shape, layout=layout, transposed=not self.transposed)

    def model_axes(self) -> tuple[int, ...]:
        """The transposition from the caller's order to the model's."""
        if not self.transposed:
            return tuple(range(len(self.shape)))
        return _AXES_FROM_OTHER["NCHW" if self.layout == "NHWC" else "NHWC"]

    def in_model_order(self, array: np.ndarray) -> np.ndarray:
        """A view of the caller's array with the model's order of axes."""
        return array.transpose(self.model_axes()) if self.transposed else array

    def in_caller_order(self, array: np.ndarray) -> np.ndarray:
        """The model's array with the caller's order of axes."""
        if not self.transposed:
            return array
        return np.ascontiguousarray(array.transpose(_AXES_FROM_OTHER[str(self.layout)]))


class TensorList(tuple[TensorInfo, ...]):
    """Inputs or outputs in the order of their index. A name works as a subscript too."""

    @classmethod
    def of_stored(cls, tensors: Sequence[Tensor], role: str) -> "TensorList":
        """Older files name no tensors; those are called `input_0`, `output_0` and so on."""
        infos = []
        for index, tensor in enumerate(tensors):
            name = tensor.name or f"{role}_{index}"
            layout = "NCHW" if len(tensor.shape) == 4 else None
            infos.append(TensorInfo(index, name, tensor.shape, "float32", layout, tensor))
        return cls(infos)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return super().__getitem__(key)
        if isinstance(key, str):
            return self._named(key)
        try:
            return super().__getitem__(operator.index(key))
        except (IndexError, TypeError):
            raise InputError(f"there is no tensor {key!r}; {self._choices()}") from None

    def __contains__(self, key: object) -> bool:
        return key in self.names if isinstance(key, str) else super().__contains__(key)

    @property
    def names(self) -> tuple[str, ...]:
        """In the order of the index."""
        return tuple(info.name for info in self)

    def with_layout(self, key: Key, layout: str) -> "TensorList":
        """These tensors, one of them in another layout."""
        changed = self[key].with_layout(layout)
        return TensorList(changed if info.index == changed.index else info for info in self)

    def with_layouts_of(self, earlier: "TensorList") -> "TensorList":
        """These tensors, in the layouts that the caller chose for `earlier`."""
        return TensorList(
            new.with_layout(old.layout) if old.transposed and old.layout and new.layout else new
            for new, old in zip(self, earlier, strict=True)
        )

    def _named(self, name: str) -> TensorInfo:
        found = [info for info in self if name in (info.name, (info.stored or info).name)]
        found = found or [info for info in self if name == info.source_name]
        if len(found) > 1:
            raise InputError(f"{len(found)} tensors are named {name!r}; use the index")
        if not found:
            raise InputError(f"there is no tensor {name!r}; {self._choices()}")
        return found[0]

    def _choices(self) -> str:
        return "the model has " + ", ".join(f"{info.index} ({info.name!r})" for info in self)
