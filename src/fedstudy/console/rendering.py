"""The consoles' templates. Whatever a page is given stays text."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from fedstudy.problems import counted, listing
from fedstudy.version import VERSION

_HERE = Path(__file__).parent


class Asset(NamedTuple):
    content: bytes
    kind: str


STATIC = {
    f"/static/{name}": Asset((_HERE / "static" / name).read_bytes(), kind)
    for name, kind in (("console.css", "text/css"), ("console.js", "text/javascript"), ("icon.svg", "image/svg+xml"))
}


def _visible(value: Any) -> Any:
    """Blanks control characters, with which the other side could reverse or hide part of what is shown."""
    if isinstance(value, Markup):
        return value
    text = "" if value is None else str(value)
    return text if text.isprintable() else "".join(one if one.isprintable() or one == "\n" else " " for one in text)


def _prose(text: str, start: str = "") -> Markup:
    """Sets what a message has in backticks as code, if it has this start. A query's own backticks must stay."""
    parts = re.split(rf"`({start}[^`]+)`", _visible(text))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def _day(time: datetime) -> str:
    return f"{(local := time.astimezone()).day} {local:%B %Y}"


_TEMPLATES = Environment(
    loader=FileSystemLoader([_HERE / "templates", _HERE / "hub" / "templates", _HERE / "site" / "templates"]),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"counted": counted, "listing": listing, "version": VERSION}
_TEMPLATES.filters |= {
    "prose": _prose,
    "exact": escape,  # for a field's value, which must come back as it was
    "day": _day,
    "moment": lambda time: f"{_day(time)}, {time.astimezone():%H:%M}",
}


def render(template: str, /, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
