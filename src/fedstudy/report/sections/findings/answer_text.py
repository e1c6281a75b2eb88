"""The answer in plain words. Every claim follows from a verdict in comparisons.csv."""

import math
import statistics
from typing import NamedTuple

from fedstudy.evaluation.comparison.compare import LEAST_FOR_VERDICT, Comparison
from fedstudy.evaluation.comparison.intervals import ALPHA
from fedstudy.evaluation.scoring.borrowed_models import models_a_site
from fedstudy.problems import counted, listing
from fedstudy.report.view import QUESTIONS, Summary, View
from fedstudy.report.words import capital, grouped, joined, p_equals, sentence
from fedstudy.study.study import MEAN

# A comparison that could not be tested is "unclear" in the table, with the obstacle as its note.
UNTESTED = "no verdict"

_USEFUL = 0.05  # an interval that reaches no further than this is narrow enough to choose by
_SIDES = {
    "federated": "training together",
    "transfer": "fine-tuning one hospital’s model",
    "pooled": "pooling all data",
    "local": "training alone",
    "updated": "the updated model",
    "given": "the existing model",
}
_WITH_AND_WITHOUT = {
    "image": ("adding the image", "using the columns alone"),
    "columns": ("adding the columns", "using the image alone"),
}
_CLAIMS = {
    "better": "{one} beat {other}",
    "worse": "{one} did worse than {other}",
    "equivalent": "{one} was equivalent to {other}",
    "unclear": "the data cannot tell whether {one} beats {other}",
    UNTESTED: "{one} got no verdict against {other}",
}
_AGAINST = {
    "better": "{arms} did better",
    "worse": "{arms} did worse",
    "equivalent": "{arms} {were} equivalent",
    "unclear": "for {arms} the data cannot tell",
    UNTESTED: "{arms} got no verdict",
}
_RECIPE = {"model": "model", "training": "training settings", "preprocess": "preprocessing"}


class Finding(NamedTuple):
    verdict: str
    size: str
    certainty: str


class Answer(NamedTuple):
    site: str
    verdict: str  # empty unless all the leading comparisons agree
    headline: str
    findings: list[Finding]
    cautions: list[str]


def verdict_of(one: Comparison) -> str:
    return UNTESTED if one.verdict == "unclear" and one.note else one.verdict


def answer(view: View, site: str) -> Answer:
    """Returns the answer at one site, or overall for MEAN."""
    cautions = _overall_cautions(view) if site == MEAN else _site_cautions(view, site)
    if not view.tested or site not in (MEAN, *view.tested):
        where = "" if site == MEAN else " here"
        return Answer(site, "", f"No patient was tested{where}, so there is no result.", [], cautions)
    if site == MEAN and not (view.showing or view.grouped):
        return Answer(site, "", "The sites have too few test patients for any result to be shown.", [], [])
    if site not in (MEAN, *view.showing):
        counts = " They count towards the overall result." * (site in view.grouped)
        return Answer(
            site, "", f"Its test patients are too few for a result of its own to be shown.{counts}", [], cautions
        )
    if not view.pairs:
        return Answer(site, "", _only_arm(view, site), [], cautions)
    if view.is_contest:
        return _contest(view, site, cautions)
    leading = [view.comparisons[site, pair] for pair in view.leading]
    verdicts = {verdict_of(one) for one in leading}
    verdict = verdicts.pop() if len(verdicts) == 1 else ""
    return Answer(site, verdict, _headline(view, leading), [_finding(view, one) for one in leading], cautions)


def further_findings(view: View) -> list[Finding]:
    """Returns the overall comparisons that answer a question of their own, other than those that lead."""
    pairs = [pair for pair in view.pairs if pair not in view.leading and view.asks(pair)]
    return [_finding(view, view.comparisons[MEAN, pair]) for pair in pairs]


def _by_verdict(comparisons: list[Comparison]) -> dict[str, list[Comparison]]:
    return grouped((verdict, one) for verdict in _CLAIMS for one in comparisons if verdict_of(one) == verdict)


def _contest(view: View, site: str, cautions: list[str]) -> Answer:
    reference = view.record.references[0]
    found = [view.against(site, arm, reference) for arm in view.ranked if arm != reference]
    groups = {verdict: [one.method for one in group] for verdict, group in _by_verdict(found).items()}
    clauses = [
        _AGAINST[verdict].format(arms=listing(arms, most=4), were="were" if arms[1:] else "was")
        for verdict, arms in groups.items()
    ]
    headline = f"Against arm {reference}: {'; '.join(clauses)}."
    best = view.summary[view.ranked[0], MEAN, view.metric]
    if site == MEAN and not math.isnan(best.mean):
        lead = f"The best {view.title()} of {len(view.arms)} arms was {with_interval(view, best)}"
        headline = f"{lead}, for {view.ranked[0]}. {headline}"
    verdict = next(iter(groups)) if len(groups) == 1 else ""
    return Answer(site, verdict, headline, [_finding(view, one) for one in found], cautions)


def with_interval(view: View, found: Summary, metric: str = "", named: str = "95% interval ") -> str:
    scale = view.scale(metric)
    ends = scale.interval(found.low, found.high)
    return scale.in_unit(scale.score(found.mean)) + (ends and f" ({named}{ends})")


def _headline(view: View, leading: list[Comparison]) -> str:
    groups, rank, sentences = _by_verdict(leading), view.rank(view.leading[0]), []
    # With one site that trains, no arm trains together, whatever its type.
    if (added := view.added(view.leading[0])) or (rank < len(QUESTIONS) and len(view.training) > 1):
        one, other = _WITH_AND_WITHOUT[added] if added else (_SIDES[role] for role in QUESTIONS[rank])
        if not added and QUESTIONS[rank][1] == "local" and view.borrowing(leading[0].site):
            other = "using another hospital’s own model"
        several = len({reference for _, reference in view.leading}) > 1
        for verdict, group in groups.items():
            arms = [f"{each.method} against {each.reference}" if several else each.method for each in group]
            claim = _CLAIMS[verdict].format(one=one, other=other)
            sentences.append(claim if len(groups) == 1 else f"with {listing(arms, most=4)}, {claim}")
    else:
        for verdict, (first, *rest) in groups.items():
            claim = _CLAIMS[verdict].format(one=f"arm {first.method}", other=f"arm {first.reference}")
            sentences.append(f"{claim}, and likewise in {counted(len(rest), 'other comparison')}" if rest else claim)
    return " ".join(map(sentence, sentences))


def _finding(view: View, one: Comparison) -> Finding:
    arm, reference = (
        f"{name} (other hospitals’ own models)" if name in view.borrowing(one.site) else view.label(name)
        for name in (one.method, one.reference)
    )
    metric, scale = view.title(one.metric), view.scale(one.metric)
    if math.isnan(one.difference):
        reasons = (view.caveat(name, one.site, one.metric) for name in (one.method, one.reference))
        why = joined(*dict.fromkeys(reasons)) or sentence(one.note)
        return Finding(verdict_of(one), f"{arm} and {reference} cannot be compared on {metric}.", why)
    results = (view.summary[name, one.site, one.metric].mean for name in (one.method, one.reference))
    means = [scale.in_unit(scale.score(result)) for result in results]
    interval = "" if one.note else f" (95% interval {scale.signed(one.low)} to {scale.signed(one.high)})"
    size = (
        f"{capital(metric)} was {means[0]} for {arm} and {means[1]} for {reference}: "
        f"a difference of {scale.in_unit(scale.signed(one.difference))}{interval}."
    )
    return Finding(verdict_of(one), size, _certainty(view, one))


def _certainty(view: View, one: Comparison) -> str:
    if one.note:
        return sentence(one.note)
    width, scale = view.margin_of(one), view.scale()
    size = scale.in_unit(scale.score(width)) if view.outcome.metrics[view.metric].relative else f"{width:g}"
    margin, p = f"the margin of ±{size}", f"adjusted {p_equals(one.p_adjusted)}"
    if one.verdict == "equivalent":
        real = f" It is unlikely to be chance ({p}), but it is small." if one.p_adjusted < ALPHA else ""
        return f"The whole interval lies inside {margin}, so the difference counts as too small to matter.{real}"
    if one.verdict != "unclear":
        change = "gain" if one.verdict == "better" else "shortfall"
        though = f", though the true {change} may lie inside {margin}" if one.low < width and one.high > -width else ""
        return f"This is unlikely to be chance ({p}){though}."
    if one.low > 0 or one.high < 0:
        if one.p >= ALPHA:
            return f"The interval excludes 0, but the test does not rule out chance ({p})."
        family = view.family_size(overall=one.site == MEAN)
        return (
            f"The interval excludes 0, but this is one of {family} comparisons, and among so many that can happen by "
            f"chance. Allowing for them all, the difference is not established ({p})."
        )
    return f"The true difference could be 0, or it could be large enough to matter ({p})."


def _only_arm(view: View, site: str) -> str:
    arm = next(iter(view.arms))
    found, metric = view.summary[arm, site, view.metric], view.title()
    if site == MEAN:
        return "There is one arm, so nothing is compared."
    if math.isnan(found.mean):
        return f"There is no {metric}. {view.caveat(arm, site, view.metric)}"
    return f"{capital(metric)} was {with_interval(view, found)} for {view.label(arm)}."


def _overall_cautions(view: View) -> list[str]:
    if not view.tested:
        return []
    cautions = []
    if view.pairs and view.rank(view.pairs[0]) and view.role(view.pairs[0][1]) != "given":
        cautions.append(
            "No federated arm is compared with a local one, so this study does not say whether "
            "federated training beats training alone."
        )
    elif view.pairs and view.external and not view.rank(view.pairs[0]):
        cautions.append(
            "No hospital is tested with its own model, so this study does not say whether training together beats "
            "training alone."
        )
    if view.is_contest:
        cautions.append(
            f"Arms are tested against {view.record.references[0]} and not against each other, so their order may be "
            "chance. The best of several arms tends to look better than it will on new patients."
        )
    cautions += _unlike(view)
    cautions += _gaps(view, MEAN)
    by_stratum = list(zip(*(site.tested_patients for site in view.record.sites.values()), strict=True))
    # Where there is no total, a hidden count is one at least.
    tested = view.record.tested_patients or [sum(1 if one is None else one for one in each) for each in by_stratum]
    fewest = view.outcome.patients_behind(next(iter(view.outcome.metrics)), sum(tested), tested, math.nan)
    if view.leading and all(verdict_of(view.comparisons[MEAN, pair]) == UNTESTED for pair in view.leading):
        cautions += _too_few(view, sum(tested), fewest)
    if borrowers := [site for site in view.tested if view.borrowing(site)]:
        cautions.append(_borrowed(view, borrowers))
    return cautions


def _too_few(view: View, patients: int, fewest: float) -> list[str]:
    """Says how little so small a test set can show, and how large one would have to be."""
    relative = view.outcome.metrics[view.metric].relative
    results = (view.summary[arm, MEAN, view.metric] for arm in view.arms)
    widths = [(one.high - one.low) / 2 / (one.mean if relative else 1) for one in results if one.mean or not relative]
    known = [width for width in widths if width > 0]
    if fewest >= LEAST_FOR_VERDICT or not known or (reach := statistics.median(known)) <= _USEFUL:
        return []
    needed, style = float(f"{patients * (reach / _USEFUL) ** 2:.1g}"), ".0%" if relative else ".2f"
    return [
        f"The test set is too small to name a winner. Each arm’s {view.title()} is known only to about "
        f"±{reach:{style}}, so their order may be chance, and no more trials can mend that. It would take roughly "
        f"{needed:,.0f} test patients to know it to ±{_USEFUL:{style}}."
    ]


def _site_cautions(view: View, site: str) -> list[str]:
    borrowed = [_borrowed(view, [site])] if view.borrowing(site) and not view.leaves_sites_out else []
    return view.notices("size", site) + borrowed + (_gaps(view, site) if site in view.showing else [])


def _gaps(view: View, site: str) -> list[str]:
    """Says what is left out of the means that an answer quotes."""
    quoted = dict.fromkeys(arm for pair in view.leading for arm in pair) or view.arms
    defined = [arm for arm in quoted if not math.isnan(view.summary[arm, site, view.metric].mean)]
    caveats = {arm: view.caveat(arm, site, view.metric) for arm in defined}
    if len(set(caveats.values())) == 1:
        return list(filter(None, set(caveats.values())))
    return [f"Arm {arm}. {caveat}" for arm, caveat in caveats.items() if caveat]


def _borrowed(view: View, sites: list[str]) -> str:
    models = len(view.training) - view.leaves_sites_out
    each = models_a_site(models, len(view.unseen))
    drawn = f" Each hospital is scored with {each:,} of those models, drawn at random." * (each < models)
    if view.leaves_sites_out:
        return (
            f"A hospital that is left out has no model of its own. Its result for {listing(view.borrowing(sites[0]))} "
            f"is the mean of the metrics of the other hospitals’ own models.{drawn}"
        )
    return (
        f"No model was trained at {listing(sites)}. The result there for {listing(view.borrowing(sites[0]))} "
        f"is the mean of the metrics of the training hospitals’ own models.{drawn}"
    )


def _unlike(view: View) -> list[str]:
    """Warns where compared arms differ in more than the question asks about, which may then not be the cause."""
    arms: dict[tuple[str, str], list[str]] = {}
    written = view.variant.resolved_arms()
    for arm, reference in view.leading:
        keys = [key for key in _RECIPE if key != "preprocess" or not view.added((arm, reference))]
        parts = [_RECIPE[key] for key in keys if written[arm][key] != written[reference][key]]
        if parts and view.asks((arm, reference)) and not view.arms[reference].is_given:
            arms.setdefault((reference, listing(parts)), []).append(arm)
    cautions = []
    for (reference, unlike), names in arms.items():
        who = f"{listing(names, most=12)} also differ from {reference}"
        who = who if names[1:] else f"{names[0]} and {reference} also differ"
        cautions.append(f"The arms {who} in their {unlike}, which may account for any difference between them.")
    return cautions
