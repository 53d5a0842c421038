"""Filling in the templates. A page stands alone: it has no scripts and fetches nothing."""

from typing import Any

import jinja2
from markupsafe import Markup

from kneron_mdl import __version__
from kneron_mdl._support.notices import printable


def _visible(value: object) -> object:
    return value if isinstance(value, Markup) else printable(value)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_visible,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **context: Any) -> str:
    return _TEMPLATES.get_template(template).render(version=__version__, zip=zip, **context)
