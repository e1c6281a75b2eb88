"""Builds the manual as a site. The pages are plain Markdown, so what only Sphinx needs is added as they are read."""

import re
from pathlib import Path

from fedstudy.version import VERSION

project, release = "fedstudy", VERSION
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme = "furo"
html_title = f"fedstudy {VERSION}"
html_show_copyright = html_copy_source = html_use_index = False

# Each of these files at the top of the repository takes the place of a page that only points to it.
TOP_LEVEL = ("CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md")


def _navigation(index):
    """Makes a section of the sidebar from the links under each heading of the index."""
    for section in index.split("\n## ")[1:]:
        entries = "\n".join(re.findall(r"(?m)^- \[[^]]*\]\((.*?)\.md\)", section))
        yield f"\n```{{toctree}}\n:hidden:\n:caption: {section.splitlines()[0]}\n\n{entries}\n```\n"


def _adapt(app, name, source):
    text = source[0]
    for file in TOP_LEVEL:
        if f"{name}.md" == file.lower():
            app.env.note_dependency(path := Path(app.srcdir).parent / file)
            text = path.read_text(encoding="utf-8").replace("](docs/", "](")
    for file in TOP_LEVEL:
        text = text.replace(f"../{file}", file.lower()).replace(f"]({file}", f"]({file.lower()}")
    source[0] = text + ("".join(_navigation(text)) if name == "index" else "")


def setup(app):
    app.connect("source-read", _adapt)
