"""Choosing a device for each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kneron_mdl.compiler.importing.network import Network
from kneron_mdl.compiler.support import HostOperator, judge
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.cpu_ops.registry import is_custom
from kneron_mdl.graph import Concat, Graph, Layer, Operator, Slice, subgraph
from kneron_mdl.runtime.devices import CPU, chip_refusal, is_board, simulated_chip
from kneron_mdl.runtime.options import Options
from kneron_mdl.runtime.plan import operator_type
from kneron_mdl.runtime.source.partition import group_layers

_MAX_NEF_CHANNELS = 4


@dataclass(frozen=True)
class Region:
    """Layers that run together, each with its reason for not being on its first choice."""

    device: str
    graph: Graph
    reasons: tuple[str, ...]


def fits_nef(graph: Graph) -> bool:
    """Whether a KL520 model file can describe the graph's inputs."""
    return len(graph.inputs) == 1 and graph.values[graph.inputs[0]].shape[1] <= _MAX_NEF_CHANNELS


def only_rearranges(layer: Layer) -> bool:
    return isinstance(layer, HostOperator) and layer.only_rearranges


class Placer:
    """Gives each layer to the first of its devices that has not refused it."""

    def __init__(self, network: Network, options: Options, unavailable: Mapping[str, str]) -> None:
        self._network, self._options, self._unavailable = network, options, unavailable
        self._refused: dict[tuple[str, Layer], str] = {}
        _check_placement_keys(network, options)

    def regions(self, npu_refusal: str | None = None) -> list[Region]:
        """The regions in running order. `npu_refusal` keeps every layer off the NPUs."""
        while True:
            regions = self._group(npu_refusal)
            if not self._refuse_unfit(regions):
                return regions

    def refuse(self, region: Region, reason: str) -> None:
        self._refused.update({(region.device, layer): reason for layer in region.graph.layers})

    def require_no_fallback(self, regions: Sequence[Region]) -> None:
        fallen = [
            f"\n  {layer.name} ({operator_type(layer)}): {reason}"
            for region in regions
            for layer, reason in zip(region.graph.layers, region.reasons, strict=True)
            if region.device == CPU and reason and not only_rearranges(layer)
        ]
        if fallen:
            more = f"\n  and {len(fallen) - 10} more" if len(fallen) > 10 else ""
            raise UnsupportedError(
                f"cpu_fallback is off, but these would run on the CPU:{''.join(fallen[:10])}{more}"
            )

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

    def _choose(self, layer: Layer, npu_refusal: str | None) -> tuple[str, str]:
        origin = self._network.origins.get(layer.name)
        keys = (origin.name, origin.op_type) if origin else (layer.name,)
        reasons: list[str] = []
        for device in self._options.devices_for(*keys, operator_type(layer)):
            reason = None if device == CPU else self._refusal(device, layer) or npu_refusal
            if reason is None:
                return device, "; ".join(reasons)
            if reason not in reasons:
                reasons.append(reason)
        return CPU, "; ".join(reasons)

    def _refusal(self, device: str, layer: Layer) -> str | None:
        if isinstance(layer, Operator) and is_custom(layer.op_type):
            return "it is a registered custom operator"
        verdict = judge(layer, self._network.graph)
        if verdict.place == "host":
            return verdict.reason
        known = self._unavailable.get(device) or self._refused.get((device, layer))
        return known or chip_refusal(simulated_chip(device))

    def _refuse_unfit(self, regions: Sequence[Region]) -> bool:
        """Refuse the regions that are not worth a device or that it cannot take. True if any."""
        count = len(self._refused)
        taken = set()
        for region in sorted(regions, key=lambda region: -len(region.graph.layers)):
            if region.device == CPU:
                continue
            if all(isinstance(layer, Concat | Slice | Operator) for layer in region.graph.layers):
                self.refuse(region, "alone it only moves data, so the NPU would gain nothing")
            elif is_board(region.device) and not fits_nef(region.graph):
                self.refuse(region, f"a region on {region.device} has one input of 1 to 4 channels")
            elif is_board(region.device) and region.device in taken:
                self.refuse(region, f"{region.device} holds one region, and has a larger one")
            else:
                taken.add(region.device)
        return len(self._refused) > count


def _check_placement_keys(network: Network, options: Options) -> None:
    known = {text for node in network.origins.values() for text in (node.name, node.op_type)}
    known.update(text for each in network.graph.layers for text in (each.name, operator_type(each)))
    for key in options.placement.keys() - known:
        raise InputError(
            f"placement names {key!r}, but the model has no such node or operator type"
        )
