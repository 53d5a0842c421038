"""Seeing inside runs: traces, profiles, ranges and intermediate tensors."""

import json
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.notices import printable
from kneron_mdl.core.errors import InputError
from kneron_mdl.engines import Engine, Probe
from kneron_mdl.graph import Layer
from kneron_mdl.runtime.jobs import Job

FORMAT_VERSION = 1
MAX_TRACE_EVENTS = 1_000_000


class Watcher:
    """Is told what happens in the runs of `Session.watch`. Times are `time.perf_counter()`'s."""

    wants_layers = False
    wants_values = False

    def on_span(self, name: str, kind: str, began: float, ended: float) -> None:
        """A run, its wait in the queue, an NPU segment, a knot or a region has ended."""

    def on_layer(self, name: str, kind: str, began: float, ended: float) -> None:
        """A layer has run."""

    def on_values(self, values: Mapping[str, np.ndarray]) -> None:
        """Some tensors of one sample have been made."""


class Trace(Watcher):
    """A timeline for Perfetto. It keeps the latest million events; sessions may share it."""

    def __init__(self, layers: bool = False) -> None:
        self.wants_layers = layers
        self._events: deque[tuple[str, str, float, float, int]] = deque(maxlen=MAX_TRACE_EVENTS)

    def on_span(self, name: str, kind: str, began: float, ended: float) -> None:
        self._events.append((name, kind, began, ended, threading.get_native_id()))

    def on_layer(self, name: str, kind: str, began: float, ended: float) -> None:
        if self.wants_layers:
            self.on_span(name, f"layer,{kind}", began, ended)

    def save(self, path: PathLike) -> None:
        """Write the Trace Event Format, which ui.perfetto.dev opens."""
        spans = sorted(self._events.copy(), key=lambda span: (span[2], -span[3]))
        events: list[dict[str, Any]] = []
        for number, (name, kind, began, ended, thread) in enumerate(spans):
            start_us, end_us = (round((t - spans[0][2]) * 1e6, 3) for t in (began, ended))
            event = {"name": name, "cat": kind, "ts": start_us, "pid": os.getpid(), "tid": thread}
            if kind == "request":  # these overlap, so each needs a track of its own
                events.append({**event, "ph": "b", "id": number})
                events.append({**event, "ph": "e", "id": number, "ts": end_us})
            else:
                events.append({**event, "ph": "X", "dur": round(end_us - start_us, 3)})
        _save_json(path, {"traceEvents": events, "displayTimeUnit": "ms"})


class Profile(Watcher):
    """Each layer's mean time for one sample. A layer that is fused into another shows 0."""

    wants_layers = True

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], tuple[float, int]] = {}

    def on_layer(self, name: str, kind: str, began: float, ended: float) -> None:
        total, count = self._totals.get((name, kind), (0.0, 0))
        self._totals[name, kind] = (total + ended - began, count + 1)

    @property
    def layers(self) -> list[tuple[str, str, float]]:
        """Name, operator and seconds, in running order."""
        return [(*key, total / count) for key, (total, count) in self._totals.copy().items()]

    def save(self, path: PathLike) -> None:
        """Write the layers and their times as JSON."""
        rows = [{"name": n, "operator": kind, "seconds": s} for n, kind, s in self.layers]
        _save_json(path, {"layers": rows})

    def __str__(self) -> str:
        layers = self.layers
        total = sum(seconds for *_, seconds in layers) or 1.0
        return "\n".join(
            f"{seconds * 1e3:9.3f} ms {seconds / total:6.1%}  {printable(f'{kind:12} {name}')}"
            for name, kind, seconds in layers
        )


class MinMax(Watcher):
    """Each tensor's least and greatest value: stored integers on the NPU, real on the host."""

    wants_values = True

    def __init__(self) -> None:
        self.ranges: dict[str, tuple[float, float]] = {}

    def on_values(self, values: Mapping[str, np.ndarray]) -> None:
        for name, array in values.items():
            finite = array[np.isfinite(array)] if array.dtype.kind == "f" else array
            if finite.size:
                low, high = finite.min().item(), finite.max().item()
                old_low, old_high = self.ranges.get(name, (low, high))
                self.ranges[name] = (min(low, old_low), max(high, old_high))

    def save(self, path: PathLike) -> None:
        """Write the ranges as JSON."""
        _save_json(path, {"ranges": self.ranges.copy()})


class Dump(Watcher):
    """Every tensor of the latest sample, by name."""

    wants_values = True

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}

    def on_values(self, values: Mapping[str, np.ndarray]) -> None:
        self.tensors.update((name, array.copy()) for name, array in values.items())

    def save(self, folder: PathLike) -> None:
        """Write one .npy file a tensor, and an `index.json` from names to files."""
        files = {}
        for number, (name, array) in enumerate(self.tensors.copy().items()):
            files[name] = f"{number:04}_{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:80]}.npy"
            dram_formats.write_array(Path(folder) / files[name], array)
        _save_json(Path(folder) / "index.json", {"tensors": files})


class Watching(Probe):
    """Runs each part of a model in the way that the watchers need, and tells them."""

    is_over = False  # its block has ended, so no further run starts with it

    def __init__(
        self, watchers: Sequence[Watcher], job: Job | None = None, prefix: str = ""
    ) -> None:
        if not all(isinstance(watcher, Watcher) for watcher in watchers):
            raise InputError("watch takes watchers, such as Trace() or Profile()")
        self.watchers = tuple(watchers)
        self.wants_knots = bool(watchers)
        self.wants_layers = any(watcher.wants_layers for watcher in watchers)
        self.wants_values = any(watcher.wants_values for watcher in watchers)
        self._job, self._prefix = job, prefix

    def within(self, job: Job, prefix: str = "") -> "Watching":
        """For one run, or for one of its regions, whose names may repeat those of another."""
        return Watching(self.watchers, job, prefix)

    def checkpoint(self) -> None:
        if self._job is not None:
            self._job.checkpoint()

    def run_segment(self, engine: Engine, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with self.span("segment", "NPU"):
            outputs = engine.run(inputs)
        if self.wants_layers:
            with self.span("layers, run again", "NPU"):
                began = time.perf_counter()
                seconds = engine.profile(inputs, repeats=1)
                for layer, duration in zip(engine.graph.layers, seconds, strict=True):
                    self.layer_ran(layer, began, began + duration)
                    began += duration
        if self.wants_values:
            self.saw(engine.run_all(inputs))
        return outputs

    @contextmanager
    def span(self, name: str, kind: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.tell(self._prefix + name, kind, began, time.perf_counter())

    @contextmanager
    def operator(self, layer: Layer) -> Iterator[None]:
        with self.span(layer.name, "CPU"):
            began = time.perf_counter()
            yield
            self.layer_ran(layer, began, time.perf_counter())

    def tell(self, name: str, kind: str, began: float, ended: float) -> None:
        """Tell the watchers of a span that has ended."""
        for watcher in self.watchers:
            watcher.on_span(name, kind, began, ended)

    def layer_ran(self, layer: Layer, began: float, ended: float) -> None:
        """Tell the watchers of a layer that has run."""
        for watcher in self.watchers:
            watcher.on_layer(self._prefix + layer.name, layer.kind, began, ended)

    def saw(self, values: Mapping[str, np.ndarray]) -> None:
        named = {self._prefix + name: array for name, array in values.items()}
        for watcher in self.watchers:
            watcher.on_values(named)


def _save_json(path: PathLike, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps({"version": FORMAT_VERSION, **content}).encode())
