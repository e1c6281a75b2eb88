"""Reads a report as its reader would: words, table cells and figures."""

from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

_EMPTY = {"meta", "img", "br"}


class _Builder(HTMLParser):
    """Fails on a tag that is closed out of turn."""

    def __init__(self):
        super().__init__()
        self.tree = ElementTree.TreeBuilder()
        self.open = []

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        self.open.append(tag)
        if tag in _EMPTY:
            self.handle_endtag(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag
        self.tree.end(tag)

    def handle_data(self, data):
        if self.open and self.open[-1] != "style":
            self.tree.data(data)


def read_page(results):
    return parse(results.folder / "report.html")


def parse(path):
    builder = _Builder()
    builder.feed(path.read_text(encoding="utf-8"))
    return builder.tree.close()


def words(element):
    return " ".join(" ".join(element.itertext()).split())


def section(page, name):
    """What a section holds, without the heading that it is folded under."""
    found = page.find(f".//section[@id='{name}']")
    if found is None or (fold := found.find("details[@class='part']")) is None:
        return found
    inside = ElementTree.Element("section")
    inside.extend(fold[1:])
    return inside


def with_class(element, name):
    return [found for found in element.iter() if name in found.get("class", "").split()]


def overall(page):
    return with_class(page, "overall")[0]


def doubts(page):
    return words(with_class(page, "doubts")[0])


def hospital(page, name):
    (found,) = (one for one in with_class(page, "hospital") if words(one.find(".//h3")) == name)
    return found


def headline(answer):
    return words(with_class(answer, "headline")[0])


def cells(table):
    """By row, then column. A row under a subheading is named by both."""
    columns, found, heading = [words(column) for column in table.findall("./thead/tr/th")], {}, None
    for row in table.findall("./tbody/tr"):
        label = words(row.find("th"))
        if row.get("class") == "heading":
            heading = label
        else:
            found[(heading, label) if heading else label] = dict(
                zip(columns, map(words, row.findall("td")), strict=True)
            )
    return found


def figures(element):
    """Each figure's SVG, by title."""
    return {image.get("alt"): b64decode(image.get("src").partition(",")[2]) for image in element.iter("img")}


def labels(svg):
    return ["".join(text.itertext()) for text in ElementTree.fromstring(svg).findall(".//{*}text")]


def plus(value):
    return f"{value:+.3f}".replace("-", "−")
