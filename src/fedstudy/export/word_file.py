"""Writes manuscripts as a Word file, with tables that can be edited."""

import io
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import docx
from docx.document import Document
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Mm, Pt
from docx.table import _Cell
from docx.text.paragraph import Paragraph
from docx.text.run import Run

from fedstudy.export.journal_figures import PAGE_MM
from fedstudy.export.manuscript import Manuscript
from fedstudy.report.exhibits.paper_section import Exhibit
from fedstudy.report.table import Cell, Table

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_A4 = 210, 297  # mm
_SMALL = 8.5  # points


def word_file(title: str, manuscripts: Sequence[Manuscript], images: Mapping[tuple[str, str], bytes]) -> bytes:
    """`images` has each figure's PNG, by its variant and name."""
    document = docx.Document()
    page, about = document.sections[0], document.core_properties
    page.page_width, page.page_height = map(Mm, _A4)
    page.left_margin = page.right_margin = Mm((_A4[0] - PAGE_MM) / 2)
    document.styles["Normal"].font.name = "Calibri"
    about.author = about.comments = ""
    about.created = about.modified = datetime.now(UTC)
    _write(document.add_heading(level=0), title)
    for one in manuscripts:
        level = 1 + bool(manuscripts[1:])
        if manuscripts[1:]:
            _write(document.add_heading(level=1), f"Variant {one.variant}")
        for heading, paragraphs in (*one.findings.items(), ("Methods", one.methods)):
            _write(document.add_heading(level=level), heading)
            for text in paragraphs:
                _write(document.add_paragraph(), text)
        own = {name: image for (variant, name), image in images.items() if variant == one.variant}
        _exhibits(document, "Tables and figures", level, one.exhibits, own)
        if one.equation:
            document.add_heading("The model’s equation", level)
            _write(document.add_paragraph(), one.equation[0])
            _write(document.add_paragraph(), "\n".join(one.equation[1:]), _SMALL).font.name = "Courier New"
        _exhibits(document, "Supplement", level, one.supplement, own)
    document.save(file := io.BytesIO())
    return file.getvalue()


def _write(paragraph: Paragraph, text: str, size: float = 0, bold: bool = False) -> Run:
    run = paragraph.add_run(_NOT_XML.sub(" ", text))
    run.font.size, run.bold = Pt(size) if size else None, bold or None
    return run


def _exhibits(document: Document, heading: str, level: int, exhibits: list[Exhibit], images: dict[str, bytes]) -> None:
    if exhibits:
        document.add_heading(heading, level).paragraph_format.page_break_before = True
    for one in exhibits:
        first = document.add_paragraph()
        first.paragraph_format.keep_with_next, first.paragraph_format.space_before = True, Pt(14)
        if isinstance(one, Table):
            _write(first, one.caption, bold=True)
            _table(document, one)
            notes = [one.key, *(f"[{number}] {note}" for note, number in one.footnotes.items())]
            _write(document.add_paragraph(), "\n".join(filter(None, notes)), _SMALL)
        else:
            first.add_run().add_picture(io.BytesIO(images[one.name]), width=Mm(PAGE_MM))
            _write(caption := document.add_paragraph(), f"{one.title}. ", bold=True)
            _write(caption, one.caption)


def _table(document: Document, table: Table) -> None:
    across = len(table.columns)
    grid, each = document.add_table(0, across + 1, "Table Grid"), min(144 / across, 36)
    grid.autofit = False
    for at, column in enumerate(grid.columns):
        column.width = Mm(each if at else PAGE_MM - each * across)
    head = grid.add_row()
    # Word repeats a row that is marked so on every page.
    head._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader", {qn("w:val"): "true"}))
    for at, (cell, text) in enumerate(zip(head.cells, [table.corner, *table.columns], strict=True)):
        _fill(cell, Cell(text), table, centred=bool(at), bold=True)
    for row in table.rows:
        (added := grid.add_row())._tr.get_or_add_trPr().append(OxmlElement("w:cantSplit"))
        first, *cells = added.cells
        _fill(first, Cell(row.label), table, centred=False, bold=not row.cells or "total" in row.style)
        first.paragraphs[0].paragraph_format.left_indent = Mm(3 * ("inner" in row.style))
        for cell, content in zip(cells, row.cells, strict=False):
            _fill(cell, content, table, centred=True, bold=False)


def _fill(cell: _Cell, content: Cell, table: Table, centred: bool, bold: bool) -> None:
    paragraph = cell.paragraphs[0]
    paragraph.alignment = WD_ALIGN_PARAGRAPH.CENTER if centred else None
    _write(paragraph, content.text, _SMALL, bold)
    if content.note:
        _write(paragraph, f" [{table.footnotes[content.note]}]", _SMALL).font.superscript = True
    if content.below:
        _write(paragraph, f"\n{content.below}", _SMALL - 1)
