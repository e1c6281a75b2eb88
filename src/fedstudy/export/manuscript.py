"""What the Word file says and shows of one variant."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from fedstudy.export.disclosure import keeps_rules
from fedstudy.federation.limits import MIN_COUNT
from fedstudy.report.effect.effect_section import TreatmentEffect
from fedstudy.report.exhibits.paper_section import Exhibit, Paper, numbered
from fedstudy.report.page import chapter
from fedstudy.report.paper.methods_text import Methods
from fedstudy.report.regression.coefficient_section import Coefficients
from fedstudy.report.regression.equation_section import FullEquation
from fedstudy.report.regression.terms_section import JointTests
from fedstudy.report.regression.update_section import Updates
from fedstudy.report.section import Section
from fedstudy.report.sections.findings.answer_section import Answers
from fedstudy.report.sections.findings.optimism_section import Optimism
from fedstudy.report.sections.findings.results_section import SiteResults
from fedstudy.report.sections.findings.spread_section import SiteSpread
from fedstudy.report.sections.findings.subgroup_section import Subgroups
from fedstudy.report.sections.predictions.prediction_sections import Thresholds
from fedstudy.report.table import Table
from fedstudy.report.view import View

_COARSE = f"Net benefit is given only at thresholds between which each class had no patient, or at least {MIN_COUNT}."


class Manuscript(NamedTuple):
    variant: str
    findings: dict[str, list[str]]  # by question
    methods: list[str]
    exhibits: list[Exhibit]
    equation: list[str]  # a sentence, and then its lines
    supplement: list[Exhibit]


def manuscript(view: View) -> Manuscript:
    """Call it within `drawing`."""
    sections, findings, equation, paper = chapter(view), dict[str, list[str]](), [], Paper(view)
    exhibits = paper.in_order(list(paper.draw()))
    for section in sections:
        match section:
            case Answers():
                findings |= section.findings() | {section.doubting: list(chain(*section.doubts()))}
            case TreatmentEffect():
                findings["The treatment’s effect"] = [section.text.headline(), *view.notices("effect caution")]
                exhibits += [replace(section.text.table(), caption="The treatment’s effect"), *section.draw()]
            case FullEquation() if keeps_rules(view):
                equation = [section.source(), *section.lines]
    supplement = list(numbered((table for section in sections for table in _supplementary(section)), "S"))
    methods = [*Methods(view).paragraphs(), *[_COARSE] * (len(view.tables.curves) > 0 and not view.real)]
    findings = {question: lines for question, lines in findings.items() if lines}
    return Manuscript(view.name, findings, methods, list(numbered(exhibits)), equation, supplement)


def _supplementary(section: Section) -> Iterator[Table]:
    view = section.view
    match section:
        case SiteResults() if len(view.tested) > 1 and view.showing:
            caption, key = (
                f"{view.heading()} at each site",
                f"Each is the mean{' (SD)' * view.real} over trials, above its 95% interval.",
            )
            yield from (replace(one, caption=caption, key=key) for one in section.by_site(view.showing))
        case SiteSpread():
            yield from section.pooled()
        case Subgroups():
            yield from (replace(one, caption=f"{one.caption} by subgroup") for one in section.tables(view.metric))
            yield from section.differences()
        case Thresholds():
            yield from section.operating_points()
        case Optimism():
            yield from section.tables()
        case Updates():
            yield from section.tables(shared=True)
        case Coefficients():
            yield from (
                replace(fit.terms, caption=f"{section.heading} of {fit.terms.caption}")
                for fit in section.fits()
                if fit.shared
            )
        case JointTests():
            yield from (replace(one, caption=f"Joint tests of {one.caption}") for one in section.tables())
        case TreatmentEffect() if len(view.tables.balance):
            yield replace(section.balance(), caption="The confounders, before and after weighting")
