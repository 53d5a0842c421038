"""A task's weight records, in the order in which its commands take them."""

from collections.abc import Sequence

import numpy as np

from kneron_mdl.compiler.targets.finishes import has_activation
from kneron_mdl.compiler.targets.kl720.finishes import SLOPE_BITS
from kneron_mdl.compiler.targets.kl720.ops import Run, Task
from kneron_mdl.compiler.targets.kl720.rewrite import WIDE_SUM_SHIFT
from kneron_mdl.graph import Conv, Dense, MaxPool
from kneron_mdl.npu_sim.kl720 import records, sizes
from kneron_mdl.npu_sim.kl720.sizes import GROUP
from kneron_mdl.npu_sim.steps import ENTRY

_UNUSED_RELU, _UNUSED_GAP = 0x04, 0x0E  # what real records have in these bytes


def records_of(task: Task, passes: Sequence[tuple[int, int]], pool: MaxPool | None) -> bytes:
    """For these of the task's passes. A pool's records follow those of every 16 channels."""
    headers = _headers(task)
    parts = [_run_records(task, run, passes, headers) for run in task.runs]
    if pool is None:
        return b"".join(part.tobytes() for part in parts)
    (batches,) = parts
    step = GROUP // sizes.BATCHES[task.mode]
    own = _blank_headers(sizes.POOL_MODES[pool.kernel[0], pool.strides[0]][1], GROUP, GROUP)
    own["flags"] = sizes.POOL_FLAGS
    return b"".join(
        batches[at : at + step].tobytes() + own.tobytes() for at in range(0, len(batches), step)
    )


def _blank_headers(mode: int, channels: int, batch: int) -> np.ndarray:
    headers = np.zeros(channels, records.HEADER)
    headers["marker"], headers["mode"] = 0xFFFF, mode
    headers["countdown"] = batch - np.arange(channels) % batch
    return headers


def _headers(task: Task) -> np.ndarray:
    """One for each output channel. Those that fill up the last batch are like the last real one."""
    finish, channels = task.finish, task.runs[-1].outputs.stop
    fields = {
        "entries": np.array([records.BODY_ENTRIES[task.mode]]),
        "flags": np.array([sizes.CONV_FLAG]),
        "relu": np.array([_UNUSED_RELU]),
        "gap": np.array([_UNUSED_GAP]),
        "bias": np.pad(finish.bias, (0, channels - len(finish.bias))),
        "fine_shift": finish.bias_shift,
        "sum_shift": finish.sum_shift - WIDE_SUM_SHIFT * (task.mode == records.DENSE),
    }
    if finish.slope:
        fields |= {"slope": finish.slope.factor, "relu": SLOPE_BITS - finish.slope.shift}
    if finish.high is not None:
        fields["relu"] = np.array([sizes.LIMIT_MARK])
    if finish.gain is not None:
        fields["relu"] = fields["relu"] | finish.gain << 4
    if finish.global_sum:
        fields["gap"] = finish.global_sum.shift // 2 << 4 | finish.global_sum.multiplier.shift
    headers = _blank_headers(task.mode, channels, sizes.BATCHES[task.mode])
    for name, values in fields.items():
        headers[name][: len(values)], headers[name][len(values) :] = values, values[-1]
    return headers


def _run_records(
    task: Task, run: Run, passes: Sequence[tuple[int, int]], headers: np.ndarray
) -> np.ndarray:
    """Bytes as (batches, passes, input groups, channels of a batch, bytes of a record)."""
    count, groups, batch = len(run.outputs), task.groups_of(run), sizes.BATCHES[task.mode]
    size = ENTRY * (1 + records.BODY_ENTRIES[task.mode])
    result = np.zeros((count, len(passes), groups, size), np.uint8)
    own = headers[run.outputs.start : run.outputs.stop]
    result[..., :ENTRY] = own.view(np.uint8).reshape(count, 1, 1, ENTRY)
    stages = sizes.RELU_FLAG * has_activation(task.finish) | sizes.GAP_FLAG * task.finish.pools
    result[:, :, 0, records.HEADER.fields["flags"][1]] |= stages  # type: ignore[index]
    if isinstance(task.layer, Conv | Dense):
        weights = _weights(task, task.layer, run)
        for number, (y, x) in enumerate(passes):
            if task.mode in sizes.WINDOWED:
                taps = weights[:, :, y : y + 3, x : x + 3].reshape(count, -1, 9)
                body = taps[..., np.argsort(records.TAP_BYTES, axis=None)]
            else:
                body = weights
            body = body.reshape(count, groups, -1).view(np.uint8)
            result[:, number, :, ENTRY : ENTRY + body.shape[2]] = body
    return np.moveaxis(result.reshape(-1, batch, *result.shape[1:]), 1, 3)


def _weights(task: Task, layer: Conv | Dense, run: Run) -> np.ndarray:
    """A run's weights as (outputs, inputs, rows, columns), filled up with zeros."""
    given = layer.weights.reshape(*layer.weights.shape[:2], *task.kernel)
    groups = layer.groups if isinstance(layer, Conv) else 1
    outputs = np.arange(run.outputs.start, min(run.outputs.stop, len(given)))
    channelwise = task.mode in sizes.CHANNELWISE
    side = 3 if task.mode in sizes.WINDOWED else 1
    window = [start + side for start in task.passes[-1]]
    weights = np.zeros((len(run.outputs), 1 if channelwise else len(run.inputs), *window), np.int8)
    filled = weights[: len(outputs), :, : task.kernel[0], : task.kernel[1]]
    own = given[outputs[0] : outputs[-1] + 1]
    if channelwise:
        filled[:] = own
    elif groups == 1:
        own = own[:, run.inputs.start : run.inputs.stop]
        filled[:, : own.shape[1]] = own
    else:
        firsts = outputs // (len(given) // groups) * given.shape[1] - run.inputs.start
        filled[np.arange(len(outputs))[:, None], firsts[:, None] + np.arange(given.shape[1])] = own
    return weights
