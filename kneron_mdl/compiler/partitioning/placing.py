"""Choosing a device for each layer."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kneron_mdl.compiler.importing.network import Network
from kneron_mdl.compiler.partitioning.build import HOST, BuildOptions, Device
from kneron_mdl.compiler.partitioning.feeding import Ranges
from kneron_mdl.compiler.support import only_rearranges
from kneron_mdl.compiler.targets import find_target
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.cpu_ops.registry import is_custom
from kneron_mdl.graph import Concat, Graph, Layer, Operator, Resample, Slice, subgraph

_LISTED = 10  # layers in one message


@dataclass(frozen=True)
class Region:
    """Layers that run together, each with its reason for not being on its first choice."""

    device: Device
    graph: Graph
    reasons: tuple[str, ...]


class Placer:
    """Gives each layer to the first of its devices that has not refused it."""

    def __init__(
        self,
        network: Network,
        options: BuildOptions,
        unavailable: Mapping[str, str],
        ranges: Ranges | None = None,
    ) -> None:
        self._ranges = ranges
        self._network, self._options, self._unavailable = network, options, unavailable
        self._target = find_target(options.target)
        self._refused: dict[tuple[Device, Layer], str] = {}
        _check_placement_keys(network, options)

    def regions(self, npu_refusal: str | None = None) -> list[Region]:
        """The regions in running order. `npu_refusal` keeps every layer off the NPUs."""
        while True:
            regions = self._group(npu_refusal)
            if not self._refuse_unfit(regions):
                return regions

    def refuse(self, region: Region, reason: str) -> None:
        """Keep the region's layers off its device from now on."""
        self._refused.update({(region.device, layer): reason for layer in region.graph.layers})

    def require_no_fallback(self, regions: Sequence[Region]) -> None:
        """Raise if any layer has fallen to the host against the caller's choice."""
        fallen = [
            f"\n  {layer.name} ({layer.kind}): {reason}"
            for region in regions
            for layer, reason in zip(region.graph.layers, region.reasons, strict=True)
            if region.device == HOST and reason and not only_rearranges(layer)
        ]
        if fallen:
            listed = "".join(fallen[:_LISTED])
            listed += f"\n  and {len(fallen) - _LISTED} more" if len(fallen) > _LISTED else ""
            raise UnsupportedError(f"cpu_fallback is off, but these would run on the CPU:{listed}")

    def _group(self, npu_refusal: str | None) -> list[Region]:
        graph = self._network.graph
        choices = [self._choose(layer, npu_refusal) for layer in graph.layers]
        return [
            Region(
                device,
                subgraph(graph, [graph.layers[number] for number in numbers]),
                tuple(choices[number][1] for number in numbers),
            )
            for device, numbers in group_layers(graph.layers, [device for device, _ in choices])
        ]

    def _choose(self, layer: Layer, npu_refusal: str | None) -> tuple[Device, str]:
        origin = self._network.origins.get(layer.name)
        keys = (origin.name, origin.op_type) if origin else (layer.name,)
        reasons: list[str] = []
        for device in self._options.devices_for(*keys, layer.kind):
            reason = None if device == HOST else self._refusal(device, layer) or npu_refusal
            if reason is None:
                return device, "; ".join(reasons)
            if reason not in reasons:
                reasons.append(reason)
        return HOST, "; ".join(reasons)

    def _refusal(self, device: Device, layer: Layer) -> str | None:
        if isinstance(layer, Operator) and is_custom(layer.op_type):
            return "it is a registered custom operator"
        verdict = self._target.judge(layer, self._network.graph)
        if verdict.place == "host":
            return verdict.reason
        if self._ranges and not self._ranges.keys() >= {*layer.inputs, *layer.outputs}:
            return "the records hold no ranges for it; delete them to record again"
        known = self._unavailable.get(device.name) or self._refused.get((device, layer))
        return known or self._options.chip_refusal(device)

    def _refuse_unfit(self, regions: Sequence[Region]) -> bool:
        """Refuse the regions that are not worth a device or that it cannot take. True if any."""
        count = len(self._refused)
        taken = set()
        for region in sorted(regions, key=lambda region: -len(region.graph.layers)):
            if region.device == HOST:
                continue
            if all(
                isinstance(layer, Concat | Slice | Resample | Operator)
                for layer in region.graph.layers
            ):
                self.refuse(region, "alone it only moves data, so the NPU would gain nothing")
            elif region.device.is_board and not self._target.takes_inputs(region.graph):
                inputs = f"one input of 1 to {self._target.max_input_channels} channels"
                self.refuse(region, f"a region on {region.device.name} has {inputs}")
            elif region.device.is_board and region.device in taken:
                self.refuse(region, f"{region.device.name} holds one region, and has a larger one")
            else:
                taken.add(region.device)
        return len(self._refused) > count


def group_layers(
    layers: Sequence[Layer], places: Sequence[Device]
) -> list[tuple[Device, list[int]]]:
    """Regions in running order: each a place and the numbers of its layers.

    A region takes every layer of its place that can run by then, so parallel branches share one.
    """
    maker = {name: number for number, layer in enumerate(layers) for name in layer.outputs if name}
    readers: dict[int, list[int]] = defaultdict(list)
    missing = []
    ready: dict[Device, list[int]] = defaultdict(list)
    for number, layer in enumerate(layers):
        needs = {maker[name] for name in layer.inputs if name in maker}
        missing.append(len(needs))
        for needed in needs:
            readers[needed].append(number)
        if not needs:
            ready[places[number]].append(number)

    regions = []
    while any(ready.values()):
        place = places[min(waiting[0] for waiting in ready.values() if waiting)]
        members = []
        while ready[place]:
            members.append(heapq.heappop(ready[place]))
            for reader in readers[members[-1]]:
                missing[reader] -= 1
                if not missing[reader]:
                    heapq.heappush(ready[places[reader]], reader)
        regions.append((place, members))
    return regions


def _check_placement_keys(network: Network, options: BuildOptions) -> None:
    known = {text for node in network.origins.values() for text in (node.name, node.op_type)}
    known.update(text for each in network.graph.layers for text in (each.name, each.kind))
    for key in options.placement.keys() - known:
        raise InputError(
            f"placement names {key!r}, but the model has no such node or operator type"
        )
