"""JSON and YAML from users, in which a repeated key is an error and not a lost entry."""

import json
from collections.abc import Sequence
from typing import Any

from kneron_mdl.core.errors import FormatError

MAX_YAML_CHARACTERS = 2 << 20  # its parser takes seconds for each megabyte


def parse_document(text: str, suffix: str) -> Any:
    """JSON, or else YAML, which also reads the lists and dicts that Python prints.

    A file whose name ends in `suffix` ".json" must be JSON. YAML's scalars stay text, so that a
    class may be called "no".
    """
    try:
        try:
            return json.loads(text, object_pairs_hook=_without_repeats)
        except ValueError as error:
            if suffix == ".json":
                raise FormatError(f"not JSON ({error})") from error
        return _parse_yaml(text)
    except RecursionError as error:
        raise FormatError("it is nested too deeply") from error


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
            pairs = self.construct_pairs(node, deep)  # type: ignore[no-untyped-call]
            if not all(isinstance(key, str) for key, _ in pairs):
                raise FormatError("a key is not plain text")
            return _without_repeats(pairs)

    if len(text) > MAX_YAML_CHARACTERS:
        raise FormatError(f"YAML is read up to {MAX_YAML_CHARACTERS >> 20} MB")
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise FormatError(f"not YAML ({' '.join(str(error).split())})") from error


def _without_repeats(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise FormatError(f"the key {key!r} stands twice")
        entries[key] = value
    return entries
