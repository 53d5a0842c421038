"""A program that was written against a release keeps working."""

import ast
import functools
import importlib
import inspect
import re
from pathlib import Path

import click
import pytest

from kneron_mdl.cli import cli
from tests.released import surface

SECTIONS = [
    pytest.param(title, body.splitlines(), id=f"{path.stem}-{title}")
    for path in sorted(Path(__file__).parent.glob("*.txt"))
    for title, body in re.findall(r"\[(.+)\]\n((?:[^\[].*\n)*)", path.read_text())
]


def missing_flags(line):
    name, *flags = line.split()
    command = cli.get_command(click.Context(cli), name)
    if command is None:
        return ["the command is gone"]
    return [f"{flag} is gone" for flag in flags if flag not in surface.flags(command)]


def broken_calls(released, value):
    """What a call that fitted the `released` signature can no longer do."""
    old = ast.parse(f"def f{released}: pass").body[0].args
    new = {each.name: each for each in surface.parameters(value) or ()}
    kinds = {each.kind for each in new.values()}
    positional = [n for n, each in new.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    by_place = [each.arg for each in (*old.posonlyargs, *old.args)]
    defaults = dict(zip(reversed(by_place), reversed(old.defaults), strict=False))
    defaults |= {k.arg: d for k, d in zip(old.kwonlyargs, old.kw_defaults, strict=True) if d}
    names = by_place + [each.arg for each in old.kwonlyargs]
    if positional[: len(by_place)] != by_place:
        yield f"the parameters are now {positional}"
    if old.vararg and inspect.Parameter.VAR_POSITIONAL not in kinds:
        yield f"*{old.vararg.arg} is gone"
    if inspect.Parameter.VAR_KEYWORD not in kinds:
        yield from (f"{name} is gone" for name in names if name not in new)
    for name, each in new.items():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        if each.default is each.empty and (name in defaults or name not in names):
            yield f"{name} is now required"
        elif name in defaults and ast.literal_eval(defaults[name]) not in (..., each.default):
            yield f"{name} now defaults to {each.default!r}"


def faults(title, line):
    if title == "kneron-mdl":
        return missing_flags(line)
    path, bracket, rest = line.partition("(")
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(title))
    if not hasattr(owner, name) and not (inspect.isclass(owner) and name in surface.members(owner)):
        return ["it is gone"]
    return list(broken_calls(bracket + rest, getattr(owner, name))) if bracket else []


@pytest.mark.parametrize(("title", "lines"), SECTIONS)
def test_every_released_name_parameter_and_flag_remains(title, lines):
    if title != "kneron-mdl":
        importlib.import_module(title)
    assert [f"{line}: {fault}" for line in lines for fault in faults(title, line)] == []


@pytest.mark.parametrize(
    ("title", "line"),
    [
        ("kneron_mdl", "unheard_of"),
        ("kneron_mdl", "Tensor.unheard_of"),
        ("kneron_mdl", "load(path, verify=True)"),
        ("kneron_mdl", "load(source, verify=False)"),
        ("kneron_mdl", "load(source=None, verify=True)"),
        ("kneron_mdl", "load(source, verify=True, *, unheard_of=1)"),
        ("kneron_mdl", "load()"),
        ("kneron-mdl", "inspect --unheard-of"),
        ("kneron-mdl", "unheard-of"),
    ],
)
def test_a_break_is_noticed(title, line):
    assert faults(title, line)
