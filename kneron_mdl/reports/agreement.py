"""Text about whether two devices agree."""

from firmware_bridge.board_test import FormsCertificate
from firmware_bridge.certification import Certificate
from firmware_bridge.comparison import TensorDifference
from kneron_mdl._support.notices import printable
from kneron_mdl._support.text import table
from kneron_mdl.npu_sim.program import candidates


def describe_difference(tensor: TensorDifference) -> str:
    """One line on a pair of tensors."""
    if tensor.problem:
        return tensor.problem
    if tensor.first_values is None:
        within = f", within {tensor.largest:.6g}" if tensor.largest else ""
        return f"all {tensor.size} values equal{within}"
    a, b = tensor.first_values
    return (
        f"{tensor.differing} of {tensor.size} values differ, by {tensor.largest:.6g} at most and "
        f"{tensor.mean:.3g} on average; first at {tensor.first_index}: {a:.9g} and {b:.9g}"
    )


def describe_certificate(result: Certificate) -> str:
    """Each run, then the rules that fit."""
    lines = [
        f"Model {run.model_id}, {run.style}: "
        + (
            f"{run.differing} of {run.values} values differ, by {run.largest_difference} at most"
            if run.differing
            else f"all {run.values} values equal"
        )
        for run in result.runs
    ]
    if result.verdict == "equal":
        lines.append("The board equals the simulator.")
    if result.rules:
        lines.append("These rules give the board's outputs:")
        lines += [f"  {rule}: {_choice(result, rule)}" for rule in candidates(result.chip)]
    elif result.exhausted:
        lines.append("No combination of the candidate rules fits.")
    elif result.simulations:
        lines.append(f"Stopped after {result.simulations} simulations; --tries allows more.")
    return "\n".join(lines)


def describe_forms(result: FormsCertificate) -> str:
    """Each test model, and then the forms that are not confirmed."""
    rows = [
        (str(x.model_id), x.subject + " (optional)" * (not x.needed), x.status)
        for x in result.results
    ]
    lines = [table([("Model", "Subject", "Result"), *rows])]
    lines += [printable(f"Model {x.model_id}: {x.detail}") for x in result.results if x.detail]
    for rule, (own, *_) in candidates(result.chip).items():
        if (choice := getattr(result.rules, rule)) != own:
            lines.append(f"The board has {rule}: {choice} (the simulator has {own})")
    needed = [x for x in result.results if x.needed]
    held = {form for x in needed if x.status == "holds" for form in x.forms}
    doubtful = {form for x in needed for form in x.forms} - held
    lines.append(f"{len(held)} of {len(held) + len(doubtful)} inferred forms hold on this board.")
    return "\n".join([*lines, *(f"  not confirmed: {form}" for form in sorted(doubtful))])


def _choice(result: Certificate, rule: str) -> str:
    if rule in result.unused:
        return "not exercised by this file"
    choice, own = getattr(result.rules, rule), candidates(result.chip)[rule][0]
    others = result.undecided.get(rule, ())
    notes = [f"the simulator has {own}"] if choice != own and own not in others else []
    notes += [f"these runs cannot tell it from {', '.join(others)}"] if others else []
    return f"{choice} ({'; '.join(notes)})" if notes else choice
