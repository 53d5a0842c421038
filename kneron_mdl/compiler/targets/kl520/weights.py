"""An operation's weight records, in the order in which its commands take them."""

from typing import Any

import numpy as np

from kneron_mdl.compiler.targets.kl520.ops import KL520Op
from kneron_mdl.graph import Conv, Dense, FixedFinish
from kneron_mdl.npu_sim.kl520.records import BN_SHIFTS, SUM_SHIFTS, pack_records


def records_of(op: KL520Op, group: int) -> bytes:
    """A large kernel's records go by group of `group` channels, then pass, then channel."""
    count = op.output.shape[0]
    headers = _header_fields(op.finish) if op.finish else {}
    if isinstance(op.layer, Dense):
        by_byte = np.zeros((count, op.record_inputs), np.int8)
        by_byte[:, op.dense_input.places()] = op.layer.weights
        return pack_records(op.mode, count, by_byte, **headers)
    if not isinstance(op.layer, Conv):
        return pack_records(op.mode, count, **headers)
    if not op.in_passes:
        return pack_records(op.mode, count, op.layer.weights, **headers)
    given = op.layer.weights
    weights = np.zeros((*given.shape[:2], 3 * op.passes[0], 3 * op.passes[1]), np.int8)
    weights[:, :, : given.shape[2], : given.shape[3]] = given
    passes = [
        pack_records(op.mode, count, weights[:, :, y : y + 3, x : x + 3], **headers)
        for y in range(0, weights.shape[2], 3)
        for x in range(0, weights.shape[3], 3)
    ]
    step = len(passes[0]) // count * group
    return b"".join(
        each[at : at + step] for at in range(0, len(passes[0]), step) for each in passes
    )


def _header_fields(finish: FixedFinish) -> dict[str, Any]:
    fields = {
        "sum_code": _codes(finish.sum_shift, SUM_SHIFTS),
        "sum_gain": finish.sum_gain,
        "bias": finish.bias,
    }
    if finish.scale:
        fields |= {
            "bn_scale": finish.scale.factor,
            "bn_code": _codes(finish.scale.shift, BN_SHIFTS),
        }
    if finish.slope:
        fields["slope"] = finish.slope.factor
    if finish.gain is not None:
        fields["relu_gain"] = finish.gain
    return fields


def _codes(shifts: np.ndarray, table: dict[int, int]) -> np.ndarray:
    return np.select([shifts == shift for shift in table.values()], list(table))
