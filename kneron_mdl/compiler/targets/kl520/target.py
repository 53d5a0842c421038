"""The KL520 as a `Target`."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.compiler.support import float_finish
from kneron_mdl.compiler.targets.base import NumberFormat, Target
from kneron_mdl.compiler.targets.kl520 import finishes, geometry, support
from kneron_mdl.compiler.targets.kl520.board_tests import board_tests
from kneron_mdl.compiler.targets.kl520.dense import DenseInput
from kneron_mdl.compiler.targets.kl520.emit import KL520Emitter
from kneron_mdl.compiler.targets.kl520.lower import lower
from kneron_mdl.compiler.targets.methods import describe
from kneron_mdl.core import kl520_knots
from kneron_mdl.core.chips import KL520
from kneron_mdl.graph import FloatFinish, Graph, Layer, Operator, Resample
from kneron_mdl.npu_sim.kl520.records import BN_SHIFTS, SLOPE_SHIFT
from kneron_mdl.npu_sim.steps import Shape

MAX_SLOPE = 32767 / 2**SLOPE_SHIFT
_WIDEST_COPY = 2048  # columns of a picture; a row's sums and results must share a bank
_WIDEST_GREY = 28  # columns
_LONGEST_GREY = geometry.MAX_SIDE // 4  # values; in chnl8 each takes four entries


class KL520Target(Target):
    chip = KL520
    numbers = NumberFormat(
        sum_shifts=(-4, 0, 1, 2, 4, 8),  # without 16, which only dead channels of real models have
        max_sum_gain=5,  # the most in real models
        bias_before_gain=False,
        max_gain=finishes.MAX_GAIN,
        slope_shift=SLOPE_SHIFT,
        rescale_shifts=tuple(sorted(BN_SHIFTS.values())),
        max_average_shift=finishes.AVERAGE_SHIFT,
        clamps=True,
        add_saturates=True,
    )
    max_kernel = support.MAX_KERNEL
    max_pad = support.MAX_PAD
    strides = support.STRIDES
    max_average = 256  # by the vendor's list of operators
    max_channels = geometry.MAX_SIDE

    fit = staticmethod(support.fit_layer)
    board_tests = staticmethod(board_tests)

    def emitter(self, graph: Graph, preference: str) -> KL520Emitter:
        return KL520Emitter(lower(graph), preference)

    def refusal(
        self, layer: Layer, sources: Sequence[tuple[int, ...]], result: tuple[int, ...]
    ) -> str | None:
        if isinstance(layer, Operator):
            return kl520_knots.refusal(kl520_knots.NEAREST, sources[0][1:], result[1:])
        finish = float_finish(layer)
        reason = support.unsupported_reason(layer, sources)
        return reason or (_finish_refusal(finish) if finish else None)

    def picture_shape(self, count: int) -> Shape:
        """A short vector is a grey picture, as 784 is 28x28. Users' programs rely on that shape."""
        if count > _LONGEST_GREY:
            return super().picture_shape(count)
        columns = max(n for n in range(1, _WIDEST_GREY + 1) if count % n == 0)
        return 1, count // columns, columns

    def dense_cost(self, shape: Shape) -> tuple[int, ...]:
        """The picture is copied first, at a cost that grows with the square of its channels."""
        too_large = shape[1] > geometry.MAX_SIDE or shape[2] > _WIDEST_COPY
        return too_large, DenseInput(shape, geometry.Format.SEQ8).entries, shape[0]

    def method(self, layer: Layer) -> tuple[str, str]:
        if isinstance(layer, Operator | Resample):
            return "knot", "the firmware's upsampling; the NPU waits meanwhile"
        return "npu", describe(layer)


def _finish_refusal(finish: FloatFinish) -> str | None:
    if finish.slope is not None and np.abs(finish.slope).max() > MAX_SLOPE:
        return "the NPU's slopes lie between -4 and 4"
    if finish.low is None and finish.high is None:
        return None
    from_zero = finish.low is not None and not finish.low.any()
    if not from_zero or (finish.high is not None and finish.high.min() <= 0):
        return "the NPU clips from 0, or from one limit near it, upwards"
    if finish.high is not None and np.ptp(finish.high):
        return "the NPU has one upper limit for all channels"
    return None if finish.slope is None else "the NPU has either a slope or limits in one layer"


TARGET = KL520Target()
