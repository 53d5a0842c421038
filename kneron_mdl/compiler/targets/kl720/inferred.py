"""Where an operation needs a form that no real stream has, so that its meaning is inferred."""

from collections.abc import Iterator

from kneron_mdl.compiler.targets.kl720.finishes import SLOPE_SHIFT
from kneron_mdl.compiler.targets.kl720.ops import KL720Op, Task
from kneron_mdl.graph import Conv, MaxPool
from kneron_mdl.npu_sim.kl720 import records, sizes

PART_OF_A_BAND = "a layer that reads only some rows of what is on the chip"
SHARED_WEIGHTS = "bands that each fetch the same stored weights"

# The largest values in real streams.
_SEEN_COLUMNS, _SEEN_INPUTS, _SEEN_OUTPUTS, _SEEN_PAD = 224, 512, 1000, 3
_SEEN_AVERAGE = (7, 7)
_SEEN_IN_PASSES = (records.CONV_RGBA, (5, 5), 1)  # mode, kernel and stride


def forms_of(op: KL720Op) -> Iterator[str]:
    """The forms that only the vendor's generator, or this project's reasoning, vouches for."""
    if pool := op.pool:
        if (pool.kernel, pool.strides) != ((2, 2), (2, 2)):
            yield f"the chip's {pool.kernel[0]}x{pool.kernel[0]} pool with stride {pool.strides[0]}"
        if any(pool.pads):
            yield f"a pool that pads with {0 if pool.zero_padding else -128}"
    if op.row_factor > 1:
        yield "a store that skips rows, to repeat or space them"
    if op.output.layout.turns > 1:
        yield "interleaved copies that are read as one wider tensor"
    if op.output.shape[2] > _SEEN_COLUMNS or op.inputs[0].shape[2] > _SEEN_COLUMNS:
        yield f"over {_SEEN_COLUMNS} columns"
    for task in op.tasks:
        yield from _task_forms(task)
        if isinstance(task.layer, Conv):
            yield from _conv_forms(task, task.layer)


def rules_beyond(op: KL720Op) -> Iterator[str]:
    """The linter's rules that only bound what real streams use, and that it goes beyond."""
    if op.pool and is_unseen(op.pool):
        yield "P1"
    if op.tasks[-1].stride > 2:
        yield "C4"


def is_unseen(pool: MaxPool) -> bool:
    """Whether it is other than the one pool of real streams."""
    return (pool.kernel, pool.strides) != ((2, 2), (2, 2)) or max(pool.pads) > 0


def _task_forms(task: Task) -> Iterator[str]:
    finish = task.finish
    if task.shape[0] > _SEEN_INPUTS or len(finish.bias) > _SEEN_OUTPUTS:
        yield f"over {_SEEN_INPUTS} input or {_SEEN_OUTPUTS} output channels"
    if len(task.runs) > 1:
        yield "a layer in several commands, each on some of the input channels"
    if task.first_group and task.mode != records.BYPASS:
        yield "a layer other than a copy that starts at a later input channel"
    if finish.pools and task.mode == records.BYPASS and task.shape[1:] != _SEEN_AVERAGE:
        yield "a global average of other than 7x7 values"
    if finish.slope and finish.slope.shift[0] != SLOPE_SHIFT:
        yield "a slope with another exponent than a board has confirmed"


def _conv_forms(task: Task, layer: Conv) -> Iterator[str]:
    in_passes, padded = len(task.passes) > 1, max(layer.pads) > 0
    if in_passes and (task.mode, task.kernel, task.stride) != _SEEN_IN_PASSES:
        yield "a kernel in several passes, other than a first 5x5 with stride 1"
    if task.mode == records.CONV1 and task.shape[1:] == (1, 1):
        yield "a 1x1 convolution on a single pixel, as for a dense layer"
    if task.stride > 2:
        yield f"a stride of {task.stride}"
    if max(layer.pads) > _SEEN_PAD:
        yield f"padding of over {_SEEN_PAD}"
    if task.mode == records.DEPTHWISE and (padded or task.stride > 1):
        yield "a depthwise layer with padding or a stride"
    if task.mode not in sizes.WINDOWED and (any(layer.pads) or task.stride > 1) and not task.skips:
        yield "a 1x1 layer that pads, crops or skips rows and columns"
    if (
        task.mode == records.CONV3
        and task.stride > 1
        and task.shape[0] > sizes.GROUP * layer.groups
    ):
        yield "a 3x3 layer with a stride on several groups of input channels"
