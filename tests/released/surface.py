"""Prints the public names, parameters and flags, as a release records them in a .txt file here.

python -m tests.released.surface > tests/released/COMMIT.txt
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import pkgutil

import click

# Modules without an `__all__` that the docs name; everything that they define is public.
DOCUMENTED = [
    f"kneron_mdl.core.{name}"
    for name in (
        *("checksums", "clock", "container", "elements", "errors", "kdp", "kdp2", "kl520_knots"),
        *("layouts", "mdl_parser", "program", "programmer", "raw_output", "scheduler", "storage"),
        "xmodem",
    )
]
SINGLE_NAMES = {
    "firmware_bridge.virtual.usb_backend": ["VirtualUsbBackend"],
    "kneron_mdl.core.description": ["INPUTS", "KNOTS", "OUTPUTS"],
    "kneron_mdl.cpu_ops.table": [],
    "kneron_mdl.runtime.differences": ["Difference", "diff"],
    "kneron_mdl.runtime.inspection": ["describe"],
}


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith(("kneron_mdl", "firmware_bridge"))


def parameters(value):
    """Those of a function or class of ours, without `self`; None for anything else."""
    if not is_ours(value) or not (inspect.isroutine(value) or inspect.isclass(value)):
        return None
    if isinstance(value, enum.EnumMeta):
        return None
    try:
        return [
            each for each in inspect.signature(value).parameters.values() if each.name != "self"
        ]
    except ValueError:
        return None


def members(cls):
    names = (
        {field.name for field in dataclasses.fields(cls)}
        if dataclasses.is_dataclass(cls)
        else set()
    )
    for base in filter(is_ours, cls.__mro__):
        names.update(vars(base), getattr(base, "_member_names_", ()))
    return sorted(name for name in names if not name.startswith("_"))


def options(command):
    """By each of their flags."""
    return {
        flag: parameter
        for parameter in command.params
        if isinstance(parameter, click.Option)
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }


def _flags(command):
    """A flag that takes a value ends in `=`, followed by its choices if it has any."""
    for flag, option in options(command).items():
        choices = "|".join(map(str, getattr(option.type, "choices", ())))
        yield flag if option.is_flag else f"{flag}={choices}"


def _signature(value):
    found = parameters(value)
    if found is None:
        return ""

    def bare(parameter):
        is_plain = type(parameter.default) in (bool, int, float, str, type(None))
        default = parameter.default if is_plain or parameter.default is parameter.empty else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(map(bare, found))).replace("Ellipsis", "...")


def _defined(module):
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (n.id for t in node.targets for n in ast.walk(t) if isinstance(n, ast.Name))


def _public_modules():
    import kneron_mdl

    yield "kneron_mdl", dir(kneron_mdl)
    for root in ("kneron_mdl", "firmware_bridge"):
        found = pkgutil.walk_packages(importlib.import_module(root).__path__, f"{root}.")
        for path in (root, *(each.name for each in found if "._" not in each.name)):
            module = importlib.import_module(path)
            if path in DOCUMENTED:
                yield path, [n for n in _defined(module) if n[0] != "_" and n != "TYPE_CHECKING"]
            elif path in SINGLE_NAMES:
                yield path, SINGLE_NAMES[path]
            elif "__all__" in vars(module):
                yield path, module.__all__


def lines():
    from kneron_mdl.cli import cli

    seen = set()
    for path, names in _public_modules():
        yield f"[{path}]"
        for name in names:
            value = getattr(importlib.import_module(path), name)
            yield name + _signature(value)
            if id(value) in seen:
                continue
            seen.add(id(value))
            if inspect.isclass(value) and is_ours(value):
                inner = members(value)
            elif inspect.ismodule(value):
                inner = [each for each in _defined(value) if each[0] != "_"]
            else:
                continue
            yield from (f"{name}.{each}{_signature(getattr(value, each, None))}" for each in inner)
    yield "[kneron-mdl]"
    context = click.Context(cli)
    for name in cli.list_commands(context):
        yield " ".join([name, *_flags(cli.get_command(context, name))])


if __name__ == "__main__":
    print("\n".join(lines()))
