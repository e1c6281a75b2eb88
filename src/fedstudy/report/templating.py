"""The pages' templates, in which every value is escaped."""

from base64 import b64encode
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from fedstudy.problems import counted, listing
from fedstudy.report import words


def render(template: str, **names: object) -> str:
    return templates_with(**names).get_template(template).render()


def templates_with(**names: object) -> Environment:
    templates = Environment(
        loader=FileSystemLoader(sorted(Path(__file__).parent.rglob("templates"))),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # As an image, a figure keeps its ids and styles to itself.
    templates.filters["data_url"] = lambda image, kind="svg+xml": (
        f"data:image/{kind};base64,{b64encode(image).decode()}"
    )
    # As globals, they reach imported macros too.
    templates.globals.update(names, words=words, counted=counted, listing=listing)
    return templates
