"""What a script receives: a header, and the stored integers of each output."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from kneron_mdl.parser import Tensor
from kneron_mdl.vendor_api.kp.requests import InferenceCropBox
from kneron_mdl.vendor_api.kp.values import Value


@dataclass(repr=False)
class HwPreProcInfo(Value):
    img_width: int = 0
    img_height: int = 0
    resized_img_width: int = 0
    resized_img_height: int = 0
    pad_top: int = 0
    pad_bottom: int = 0
    pad_left: int = 0
    pad_right: int = 0
    model_input_width: int = 0
    model_input_height: int = 0
    crop_area: InferenceCropBox = field(default_factory=InferenceCropBox)


@dataclass(repr=False)
class ResultHeader(Value):
    inference_number: int = 0
    crop_number: int = 0
    num_output_node: int = 0
    product_id: int = 0


class GenericDataInferenceResultHeader(ResultHeader):
    pass


@dataclass(repr=False)
class GenericImageInferenceResultHeader(ResultHeader):
    _SHOWN = (
        "inference_number crop_number num_output_node product_id num_hw_pre_proc_info "
        "hw_pre_proc_info_list"
    )

    hw_pre_proc_info_list: list[HwPreProcInfo] = field(default_factory=list)

    @property
    def num_hw_pre_proc_info(self) -> int:
        return len(self.hw_pre_proc_info_list)


@dataclass(repr=False)
class GenericRawResultHeader(ResultHeader):
    _HEXADECIMAL = "product_id"

    hw_pre_proc_info: HwPreProcInfo = field(default_factory=HwPreProcInfo)


class GenericRawBypassPreProcResultHeader(ResultHeader):
    _HEXADECIMAL = "product_id"


@dataclass(repr=False, eq=False)
class GenericRawResultNDArray(Value):
    _SHOWN = "buffer_size"

    buffer_size: int
    nodes: Sequence[tuple[Tensor, np.ndarray]] = ()


class Result(Value):
    _SHOWN = "header raw_result"
    _HEADER: ClassVar[type[ResultHeader]]

    def __init__(self, buffer_size: int) -> None:
        self.header = self._HEADER()
        self.raw_result = GenericRawResultNDArray(buffer_size)


class GenericImageInferenceResult(Result):
    _HEADER = GenericImageInferenceResultHeader
    header: GenericImageInferenceResultHeader


class GenericDataInferenceResult(Result):
    _HEADER = GenericDataInferenceResultHeader


class GenericRawResult(Result):
    _HEADER = GenericRawResultHeader
    header: GenericRawResultHeader


class GenericRawBypassPreProcResult(Result):
    _HEADER = GenericRawBypassPreProcResultHeader
