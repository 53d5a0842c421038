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


def broken_flags(line):
    name, *released = line.split()
    command = cli.get_command(click.Context(cli), name)
    if command is None:
        yield "the command is gone"
        return
    options = surface.options(command)
    for flag, equals, choices in (each.partition("=") for each in released):
        if flag not in options:
            yield f"{flag} is gone"
        elif options[flag].is_flag == bool(equals):
            yield f"{flag} {'no longer takes' if equals else 'now takes'} a value"
        elif choices and hasattr(options[flag].type, "choices"):
            lost = set(choices.split("|")).difference(map(str, options[flag].type.choices))
            yield from (f"{flag} no longer takes {choice}" for choice in lost)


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
        return list(broken_flags(line))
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
        ("kneron-mdl", "inspect --json="),
        ("kneron-mdl", "inspect --html"),
        ("kneron-mdl", "run --engine=numpy|unheard-of"),
        ("kneron-mdl", "unheard-of"),
    ],
)
def test_a_break_is_noticed(title, line):
    assert faults(title, line)
