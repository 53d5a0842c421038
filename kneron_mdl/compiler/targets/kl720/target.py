"""The KL720 as a `Target`."""

from collections.abc import Sequence
from dataclasses import replace

from kneron_mdl.compiler.targets.base import NumberFormat, Target
from kneron_mdl.compiler.targets.kernels import groups_align, kernel_passes, pass_count, ungrouped
from kneron_mdl.compiler.targets.kl720 import finishes, support
from kneron_mdl.compiler.targets.kl720.board_tests import board_tests
from kneron_mdl.compiler.targets.kl720.emit import KL720Emitter
from kneron_mdl.compiler.targets.kl720.inferred import is_unseen
from kneron_mdl.compiler.targets.kl720.lower import lower
from kneron_mdl.compiler.targets.methods import describe
from kneron_mdl.core.chips import KL720
from kneron_mdl.graph import Conv, Dense, Graph, Layer, MaxPool, Operator, Resample
from kneron_mdl.npu_sim.kl720 import sizes
from kneron_mdl.npu_sim.steps import Shape


class KL720Target(Target):
    chip = KL720
    numbers = NumberFormat(
        sum_shifts=sizes.SUM_SHIFTS,
        max_sum_gain=sizes.MAX_FINE_GAIN,
        bias_before_gain=True,
        max_gain=sizes.MAX_RELU_GAIN,
        slope_shift=finishes.SLOPE_SHIFT,
        rescale_shifts=(),
        max_average_shift=finishes.MAX_PRODUCT_SHIFT,
        total_shifts=tuple(range(0, finishes.MAX_TOTAL_SHIFT + 1, 2)),
        clamps=False,
        add_saturates=True,
    )
    max_kernel = 9  # larger ones run too, but spreading a dilated kernel further does not pay
    max_pad = support.MAX_PAD
    strides = support.STRIDES
    max_average = support.MAX_AVERAGE
    max_channels = support.MAX_SIDE

    board_tests = staticmethod(board_tests)

    def refusal(
        self, layer: Layer, sources: Sequence[tuple[int, ...]], result: tuple[int, ...]
    ) -> str | None:
        if isinstance(layer, Operator):
            layer = support.as_resample(layer, sources[0], result)
        return support.shape_refusal(layer, sources) or finishes.float_refusal(layer, sources[0])

    def method(self, layer: Layer) -> tuple[str, str]:
        if isinstance(layer, Operator | Resample):
            return "npu", "interleaved copies, through DRAM"
        if isinstance(layer, MaxPool) and is_unseen(layer) and not self.inferred_modes:
            return "npu", "max pooling, composed of 2x2 pools on doubled rows and columns"
        return "npu", describe(layer)

    def fit(self, layer: Layer, input_shape: Sequence[int]) -> Layer:
        """A dense layer becomes a kernel over its whole input: that arithmetic is better known."""
        if isinstance(layer, Dense):
            weights = layer.weights.reshape(-1, *input_shape[1:])
            layer = Conv(layer.name, layer.inputs, layer.outputs, weights, layer.finish)
        if not isinstance(layer, Conv):
            return layer
        if not groups_align(layer, sizes.GROUP):
            layer = ungrouped(layer)
        return replace(layer, block_channels=sizes.GROUP, passes=kernel_passes(layer.kernel))

    def dense_cost(self, shape: Shape) -> tuple[int, ...]:
        """Each pass has a record of the same size, whatever the picture's channels."""
        return (pass_count(shape[1]) * pass_count(shape[2]),)

    def emitter(self, graph: Graph, preference: str) -> KL720Emitter:
        return KL720Emitter(lower(graph, own_pools=self.inferred_modes), preference)


TARGET = KL720Target()
