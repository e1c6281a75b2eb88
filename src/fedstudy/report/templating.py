"""Renders the pages' templates, in which every value is escaped."""

from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fedstudy.problems import counted, listing
from fedstudy.report import words


def _data_url(image: bytes, kind: str = "svg+xml") -> str:
    """An SVG is embedded as an image too, so that its ids and styles cannot clash with another's."""
    return f"data:image/{kind};base64,{b64encode(image).decode()}"


_LOADER = FileSystemLoader(sorted(Path(__file__).parent.rglob("templates")))
_JINJA = Environment(loader=_LOADER, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
_JINJA.filters["data_url"] = _data_url
_JINJA.globals.update(words=words, counted=counted, listing=listing)


def render(template: str, **names: object) -> str:
    return _JINJA.get_template(template).render(names)


def compiling() -> Iterator[object]:
    """Compiles the templates one at a time, ahead of their use."""
    return map(_JINJA.get_template, _JINJA.list_templates())
