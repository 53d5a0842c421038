"""Rules C and P: the values of the registers of CONV and PFUNC."""

from kneron_mdl.npu_sim.kl720 import records, sizes
from kneron_mdl.npu_sim.kl720.lint.steps import ConvCommand, PfuncCommand, Step, Verdicts

_ZERO = ("NZPAD", "IROW", "CONV.oformat", "CONV.16b", "PCONV.16b", "PCONV.bias", "PCONV.bshift")
_EVERY_SECOND = 1 << 16 | 1  # TRIM with w = hm = 1
_SKIPPING_VIEW = 1 << 16 | 2  # NMEM_FM2 with l = 1 and s = 2
_LEAKY = 1


def check(step: Step, verdicts: Verdicts) -> None:
    """Note what breaks the rules C1 to C9 and P1."""
    for conv in step.convs:
        if _check_mode(conv, verdicts):
            _check_channels(conv, verdicts)
            _check_stride(conv, step.convs[-1], verdicts)
            _check_sizes(conv, verdicts)
    for pfunc in step.pfuncs:
        problem = "it is neither a 2x2 maximum nor a conversion to 16W1C8B of a whole tensor"
        verdicts.require(_is_plain(pfunc), "P1", pfunc.command, problem)


def _check_mode(conv: ConvCommand, verdicts: Verdicts) -> bool:
    command, dense = conv.command, conv.mode == records.DENSE
    if not verdicts.require(conv.mode in sizes.BATCHES, "C1", command, f"its mode is {conv.mode}"):
        return False
    wrong = [name for name in _ZERO if command[name]]
    wrong += [name for name in ("CONV.pformat", "CONV.acc") if command[name] != dense]
    if conv.has_stage("relu") and (command["RELU.mode"] > _LEAKY or conv.has_stage("gap")):
        wrong.append("RELU")
    for name in wrong:
        verdicts.require(
            False, "C1", command, f"no real stream has this {name} in mode {conv.mode}"
        )
    if conv.has_stage("gap") or dense:
        holds = conv.has_stage("gap") and command["GAP.col_acc"]
        holds = holds and (
            conv.size == (sizes.DENSE_ROWS, 1) if dense else conv.mode == records.BYPASS
        )
        problem = "a global sum needs `col_acc`, and mode 0, or mode 9 on 8x1"
        verdicts.require(holds, "C8", command, problem)
    return conv.is_known


def _check_channels(conv: ConvCommand, verdicts: Verdicts) -> None:
    command, batch = conv.command, sizes.BATCHES[conv.mode]
    whole = conv.inputs == 4 if conv.mode == records.CONV_RGBA else conv.inputs % sizes.GROUP == 0
    matches = conv.outputs == conv.inputs or conv.mode not in sizes.CHANNELWISE
    holds = whole and matches and min(conv.inputs, conv.outputs) > 0 and conv.outputs % batch == 0
    verdicts.require(holds, "C2", command, "its channels are not whole groups and batches")
    if conv.in_passes:
        bare = not conv.has_stage("relu") if conv.finishes else not command["PCONV"]
        problem = "a pass covers one batch, has no activation, and no PCONV before the last"
        verdicts.require(conv.outputs == batch and bare, "C3", command, problem)
    if not command.arguments["inc"]:
        line = command["NEXT0.ch_start"] // sizes.GROUP * command["NEXT2.line_cg"]
        problem = "NEXT1.line is not where its first channel belongs"
        verdicts.require(command["NEXT1.line"] == line, "C6", command, problem)


def _check_stride(conv: ConvCommand, last: ConvCommand, verdicts: Verdicts) -> None:
    command, trims = conv.command, last.has_stage("trim")
    skips = command["NMEM_FM2"] == _SKIPPING_VIEW
    flags = (command["CONV.hstride2"], command["CONV.vstride2"])
    if conv.mode == records.CONV1:
        proper = not trims and (skips or command["NMEM_FM2"] == 1)
    else:
        proper = command["NMEM_FM2"] == 1 and (not trims or last.command["TRIM"] == _EVERY_SECOND)
    problem = "its stride is neither 1 nor 2, or is not made as its mode does it"
    verdicts.require(proper and flags == (trims or skips,) * 2, "C4", command, problem)


def _check_sizes(conv: ConvCommand, verdicts: Verdicts) -> None:
    command = conv.command
    inside = conv.has_partial_sums and sizes.sums_stay_inside(conv.mode, *conv.sums)
    verdicts.require(command["CONV.sp"] == inside, "C5", command, "`sp` does not suit its sums")
    if conv.finishes:
        copies = conv.mode == records.BYPASS and not command["PCONV"]
        holds = command["NEXT2.line_cg"] == conv.result[0] and (command["PCONV.en"] or copies)
        verdicts.require(holds, "C7", command, "`line_cg` is not its rows, or PCONV is off")
    crops = zip(conv.crop_start, conv.crop, conv.size, strict=True)
    holds = all(0 < count <= size - start for start, count, size in crops)
    verdicts.require(holds, "C9", command, "its crop leaves its input")


def _is_plain(pfunc: PfuncCommand) -> bool:
    command = pfunc.command
    whole = command["PFMOUT"] in (0, command["PFMAP0"])
    whole = whole and not any(command[name] for name in ("PZPAD", "PFMCROP", "PIROW", "PFMAP2"))
    maximum = command["POOL"] == sizes.POOL_MODES[2, 2][1] and pfunc.channels % sizes.GROUP == 0
    return pfunc.is_seen and whole and (maximum or not pfunc.pools)
