"""What differs between the layers of two fixed-point graphs."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from kneron_mdl._support.text import shape_text
from kneron_mdl.analysis.layer_table import layer_details, layer_type
from kneron_mdl.graph import Graph, Layer

_COMPARED_ELSEWHERE = ("name", "inputs", "outputs", "attributes", "routine")


def layer_changes(a: Graph, b: Graph) -> Iterator[tuple[str, str]]:
    """Pairs of a layer's name, as in `inspect --layers`, and what changed in it."""
    pairs = _pairs(a, b)
    renamed = dict(zip(a.inputs, b.inputs, strict=False))
    for old, new in pairs.items():
        renamed.update(zip(old.outputs, new.outputs, strict=False))
    for old in a.layers:
        subject = f"layer {old.name}"
        if old not in pairs:
            yield subject, f"{_summary(a, old)}, only in the first file"
        elif _summary(a, old) != _summary(b, pairs[old]):
            yield subject, f"{_summary(a, old)} -> {_summary(b, pairs[old])}"
        elif changes := list(_layer_changes(old, pairs[old], renamed)):
            yield subject, "; ".join(changes)
    matched = set(pairs.values())
    for new in b.layers:
        if new not in matched:
            yield f"layer {new.name}", f"{_summary(b, new)}, only in the second file"


def array_change(a: np.ndarray, b: np.ndarray) -> str | None:
    if a.shape != b.shape:
        return f"{a.size} values -> {b.size} values"
    changed = (a != b) & ((a == a) | (b == b))  # NaN equals NaN here
    if not changed.any():
        return None
    if a.size == 1:
        return f"{a.item():.9g} -> {b.item():.9g}"
    largest = np.abs(a[changed].astype(np.float32) - b[changed]).max()
    return f"{np.count_nonzero(changed)} of {a.size} values differ, by at most {largest:g}"


def _summary(graph: Graph, layer: Layer) -> str:
    shapes = (shape_text(graph.values[name].shape) for name in layer.outputs)
    return " ".join(filter(None, (layer_type(layer), *shapes, layer_details(layer))))


def _pairs(a: Graph, b: Graph) -> dict[Layer, Layer]:
    """Layers with the same ancestry go together, whatever their order; then the rest, in order."""
    numbers: dict[tuple[Any, ...], int] = {}
    free: dict[int, list[Layer]] = {}
    for layer, ancestry in reversed(_ancestries(b, numbers)):
        free.setdefault(ancestry, []).append(layer)
    pairs = {old: free[key].pop() for old, key in _ancestries(a, numbers) if free.get(key)}
    matched = set(pairs.values())
    rest_a = [layer for layer in a.layers if layer not in pairs]
    rest_b = [layer for layer in b.layers if layer not in matched]
    matcher = SequenceMatcher(
        a=[_summary(a, layer) for layer in rest_a], b=[_summary(b, layer) for layer in rest_b]
    )
    for _, start_a, end_a, start_b, end_b in matcher.get_opcodes():
        for old, new in zip(rest_a[start_a:end_a], rest_b[start_b:end_b], strict=False):
            if type(old) is type(new):
                pairs[old] = new
    return pairs


def _ancestries(graph: Graph, numbers: dict[tuple[Any, ...], int]) -> list[tuple[Layer, int]]:
    """A number for each layer, shared by those of one form whose inputs share numbers too."""
    of_value: dict[str, int] = {}
    result = []
    for layer in graph.layers:
        key = (_summary(graph, layer), *(of_value.get(name) for name in layer.inputs))
        number = numbers.setdefault(key, len(numbers))
        of_value.update(dict.fromkeys(layer.outputs, number))
        result.append((layer, number))
    return result


def _layer_changes(old: Layer, new: Layer, renamed: dict[str, str]) -> Iterator[str]:
    if [renamed.get(name, name) for name in old.inputs] != list(new.inputs):
        yield f"reads {', '.join(old.inputs)} -> {', '.join(new.inputs)}"
    requantised = []
    for field in fields(old):
        if field.name not in _COMPARED_ELSEWHERE:
            before, after = getattr(old, field.name), getattr(new, field.name)
            for name, change in _value_changes(field.name, before, after):
                if name.startswith("finish "):
                    requantised.append(name.removeprefix("finish "))
                else:
                    yield f"{name}: {change}"
    if requantised:
        yield f"other {', '.join(requantised)}"


def _value_changes(name: str, a: Any, b: Any) -> Iterator[tuple[str, str]]:
    if is_dataclass(a) and type(a) is type(b):
        for field in fields(a):
            inner = f"{name} {field.name.replace('_', ' ')}"
            yield from _value_changes(inner, getattr(a, field.name), getattr(b, field.name))
    elif isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        if change := array_change(a, b):
            yield name, change
    elif (a is None) != (b is None):
        yield name, "added" if a is None else "removed"
    elif a != b:
        yield name, f"{a} -> {b}"
