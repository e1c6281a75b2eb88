"""What a reader must be told about the data, though it stops nothing."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedstudy.data.cohort.simulate import label_skew
from fedstudy.data.imaging.copies import AT_OTHER_SITES, IN_TRAINING, IN_TWO_CLASSES
from fedstudy.data.records import Part
from fedstudy.evaluation.cohort.census import ColumnSummary, column_topic, topic_of
from fedstudy.evaluation.cohort.describe import Description
from fedstudy.evaluation.comparison.compare import LEAST_FOR_VERDICT
from fedstudy.methods.method import ALL, Arm
from fedstudy.privacy.small_counts import shown
from fedstudy.problems import counted, listing
from fedstudy.results.run_record import Notice
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.given_models import about_given_models
from fedstudy.runner.optimism import about_optimism
from fedstudy.runner.planning.disclosure_check import about_arms
from fedstudy.runner.planning.events import limiting, needed, of_strata
from fedstudy.runner.planning.sample_size import few_events
from fedstudy.runner.planning.starts import cannot_win
from fedstudy.runner.planning.withheld_notices import hidden_in_tables, withheld_results
from fedstudy.study.study import Variant

_SKEW_TOLERANCE = 0.02

_MOST_FAULTY = 50  # columns of one site that get a notice of their own


def notices(summary: SiteSummary) -> list[Notice]:
    found = [Notice(topic="design", text=text) for text in _design(summary) if summary.variant.arms]
    privacy = *_privacy_warnings(summary), *summary.screening, *hidden_in_tables(summary)
    found += [Notice(topic="privacy", text=text) for text in privacy]
    for name, site in summary.sites.items():
        found += [
            Notice(site=name, topic="size", text=text) for text in _size(name, site, summary) if summary.variant.arms
        ]
        if site.size:
            found += [Notice(site=name, topic="values", text=text) for text in _values(name, site)]
    return found + [Notice(topic="values", text=text) for text in _hidden_values(summary)]


def for_a_paper(summary: SiteSummary) -> list[Notice]:
    """Returns the notices on a study's design that would hold wherever it ran, and that name no site's count."""
    variant = summary.variant
    trained = [arm for arm in variant.arms.values() if summary.training and not arm.is_given]
    texts = [text for arm in trained for text in arm.model.notices(arm.name, arm.pipeline(variant.schema))]
    found = (*_splitting(summary), *about_given_models(summary), *texts, *few_events(summary)) if variant.arms else ()
    return [Notice(topic="design", text=text) for text in found]


def _design(summary: SiteSummary) -> Iterator[str]:
    variant, outcome, metric = summary.variant, summary.variant.schema.outcome, summary.variant.evaluation.metric
    yield from _splitting(summary)
    yield from about_given_models(summary)
    yield from (f"{key} is set, but has no effect without {needed}." for key, needed in _idle_keys(variant))
    if summary.moved:
        yield (
            f"{counted(summary.moved, 'row')} moved to the site with most of their patient's records. If each site "
            'numbers its own patients, that is wrong: set simulate.repeated_ids = "different-patients".'
        )
    groups = (*([site] for site in summary.showing), summary.grouped)
    tested = (summary.tested_patients(sites).by_stratum for sites in groups)
    testable = sum(counts[limiting(outcome, counts)] for counts in tested)
    if summary.counted and outcome.metrics[metric].needs_scores and testable < LEAST_FOR_VERDICT:
        yield (
            f"No verdict is possible: {metric} needs every class among a site's test rows, and the rarest "
            "has too few patients. Merge rare classes with a `map`, or choose another evaluation.metric."
            if outcome.kind == "class"
            else f"No verdict is possible: {metric} rests on too few test patients. Raise evaluation.repeats."
        )
    yield from _at_real_sites(summary)
    yield from about_arms({arm: [*_changed_rows(summary, arm)] for arm in summary.recoded})
    yield from _copies(summary)
    for (_, label), cause in cannot_win(variant).items():
        yield f"The candidate {label} is tried, but cannot win: {cause}"
    if len(summary.training) == 1:
        yield "Only one site trains, so there is nothing to gain from training together."
    networks = any(arm.model.trains_in_rounds for arm in variant.arms.values())
    if ignoring := [arm.name for arm in variant.arms.values() if _ignores_training(arm, networks)]:
        yield (
            f"The loss and keep_best are for networks, and class weights for networks and trees: {listing(ignoring)} "
            "cannot use all that is set."
        )
    counts = np.array(list(summary.strata.values()))
    if not summary.training:
        yield from few_events(summary)
        return
    if unseen := [outcome.strata[at] for at in np.flatnonzero(outcome.guarded & (counts.sum(axis=0) == 0))]:
        yield f"No training site has a record of class {listing(unseen, last='or')}, so no model can learn it."
    if (simulate := variant.origin.simulate) and simulate.split != "iid":
        reached = label_skew(counts)
        text = f"The sites' labels differ by a mean Kolmogorov-Smirnov statistic of {reached:.2f}."
        if simulate.split == "label-skew" and abs(reached - simulate.ks) > _SKEW_TOLERANCE:
            text += f" Sites of equal size cannot come closer to the {simulate.ks:g} asked for with these classes."
        yield text
    for arm in (arm for arm in variant.arms.values() if not arm.is_given):
        yield from arm.model.notices(arm.name, arm.pipeline(variant.schema))
    yield from few_events(summary)


def _changed_rows(summary: SiteSummary, arm: str) -> Iterator[str]:
    why = "since a site’s part of the sums can be seen"
    if columns := summary.recoded[arm]:
        yield f"A site recodes its rare values of {listing(columns)}, {why}. Their effects rest on the other sites."
    if sites := summary.sitting_out[arm]:
        yield f"In some or all fits, too few patients leave out {listing(sites)}, {why}."


def _splitting(summary: SiteSummary) -> Iterator[str]:
    """Yields the ways in which the rows are not split as the keys of [evaluation] might suggest."""
    evaluation, split = summary.variant.evaluation, summary.variant.schema.split
    if evaluation.test == 1:
        return
    if not summary.tested:
        yield from about_optimism(summary)
    elif evaluation.repeats > 1 and summary.fixed == set(summary.tested):
        yield "The test rows are fixed, so the repeats differ only in their validation rows and starting weights."
    asks_for_test = evaluation.test and "test" in evaluation.model_fields_set
    if split and asks_for_test:
        yield f"The column {split} decides the test rows, so evaluation.test is not used."
    if evaluation.leave_one_site_out and asks_for_test:
        yield "Each site in turn is left out and tested on whole, so evaluation.test is not used."
    if evaluation.threshold == "youden" and not any(site.has(Part.VALIDATION) for site in summary.sites.values()):
        yield (
            "The threshold is chosen on training rows, on which a flexible model looks too sure. "
            "Set evaluation.validation to choose it on other rows."
        )
    if split and evaluation.folds > 1:
        yield f"The folds rotate validation through all rows that {split} does not mark as test."
    elif split and evaluation.validation:
        yield f"evaluation.validation applies only at sites where {split} marks no validation row."


def _privacy_warnings(summary: SiteSummary) -> Iterator[str]:
    variant, dp = summary.variant, summary.variant.privacy.dp
    if dp is None:
        return
    # Even where each site trains alone, the study as a whole exposes all their patients.
    patients = sum(summary.sites[site].people for site in summary.training)
    if dp.delta * patients >= 1:
        yield (
            f"privacy.dp.delta is {dp.delta:g}, which is not below one over the training sites' "
            f"{counted(patients, 'patient')}. Even publishing some patients' records outright would meet such a delta. "
            f"Use {10.0 ** -len(str(patients)):g} or less."
        )
    if open_arms := [arm.name for arm in variant.arms.values() if arm.dp is None and not arm.is_given]:
        yield f"privacy.dp does not cover {listing(open_arms)}, whose model is the outcome's exact counts or mean."


def _copies(summary: SiteSummary) -> Iterator[str]:
    copies = {name: site.curation.copies for name, site in summary.sites.items() if not site.too_small}
    for statistic, what in (
        (IN_TRAINING, "are in two parts of a split. That flatters the results. Remove the copies."),
        (AT_OTHER_SITES, "are at another site too. That can flatter the results. Keep each at one site."),
        (IN_TWO_CLASSES, "are there with two outcomes. Mend their labels."),
    ):
        if found := [f"{name} ({shown(own[statistic])})" for name, own in copies.items() if own.get(statistic, 0) != 0]:
            yield f"Some duplicate images at {listing(found)} {what}"


def _at_real_sites(summary: SiteSummary) -> Iterator[str]:
    arms, away = summary.variant.arms.values(), set(summary.tested) - set(summary.training)
    yield from (f"Arm {arm} is {reason}." for arm, reason in summary.unavailable.items())
    for arm in arms:
        if summary.lacks(arm, ALL) and arm.name not in summary.unavailable:
            yield (
                f"Arm {arm.name} is unavailable at {listing(sorted(away))}, since a local model stays at its site. "
                "Its overall figure and its comparisons are of the other sites."
            )
    yield from withheld_results(summary)
    hiding = [site for site in summary.training if None in summary.sites[site].trainable]
    yield from dict.fromkeys(text for arm in arms for text in arm.method.notices(hiding))


def _idle_keys(variant: Variant) -> Iterator[tuple[str, str]]:
    """Yields each key that has no effect, with what it needs. That is no error, as another variant may use it."""
    simulate = variant.origin.simulate
    for key, split in (("ks", "label-skew"), ("alpha", "dirichlet")):
        if simulate and key in simulate.model_fields_set and simulate.split != split:
            yield f"simulate.{key}", f'split = "{split}"'
    trainings = [arm.training for arm in variant.arms.values()]
    if any(training.keep_best_local for training in trainings) and not any(
        arm.method.averages_rounds and arm.training.keep_best_local and arm.training.local_epochs > 1
        for arm in variant.every_arm.values()
    ):
        yield "training.keep_best_local", "several local_epochs under fedavg or its kin"
    if all(training.loss != "focal" for training in trainings):
        given = {key for training in trainings for key in training.model_fields_set}
        yield from ((f"training.{key}", 'loss = "focal"') for key in sorted(given & {"focal_gamma", "focal_alpha"}))


def _ignores_training(arm: Arm, beside_networks: bool) -> bool:
    """Whether its model cannot use all of [training] that is set. Beside a network, `keep_best` is meant for that."""
    if arm.model.trains_in_rounds or arm.method.fixed_model:
        return False
    training = arm.training
    watches = training.watched is not None and not beside_networks
    return (training.class_weights and not arm.model.uses_class_weights) or training.loss != "cross_entropy" or watches


def _size(name: str, site: Description, summary: SiteSummary) -> Iterator[str]:
    outcome, evaluation = summary.variant.schema.outcome, summary.variant.evaluation
    strata = outcome.strata
    patients, trains = site.people, site.has(Part.TRAIN)
    if not patients:
        yield f"{name} has no usable record, and takes no part."
        return
    if not trains and not summary.variant.is_test_site(name):
        yield f"{name} has no training rows, so all its rows are test rows."
    if absent := needed(outcome, site.holds):
        lack = f"no record{of_strata(outcome, absent)}"
        lack = f"no case ({lack})" if outcome.has_threshold and absent == [1] else lack
        lone = ", and a model trained there alone cannot learn what it never sees" if trains else ""
        counts = " Its rows still count in the figures for all records together." if name in summary.counted else ""
        title = next(iter(outcome.metrics.values())).title
        yield f"{name} has {counted(patients, 'patient')} and {lack}. It can have no {title}{lone}.{counts}"
    elif site.tested and site.has(Part.TEST):
        rarest = limiting(outcome, site.tested.by_stratum)
        many = "about " * site.covers_strata + counted(site.tested.by_stratum[rarest], "patient")
        if site.tested.by_stratum[rarest] < LEAST_FOR_VERDICT:
            yield f"{name} is tested on {many}{of_strata(outcome, [rarest])}: too few for a verdict that rests on them."
    if trains and not site.has(Part.TEST) and name in summary.reported:
        yield f"{name} has no test rows, so it has no results of its own."
    rare = [at for at, count in enumerate(site.patients) if count and count < evaluation.folds]
    if trains and (rare := [at for at in rare if outcome.kind == "class" or at == len(strata) - 1]):
        yield f"{name} has fewer patients{of_strata(outcome, rare)} than folds, so some folds validate on none."
    alone = (arm for arm in summary.variant.arms.values() if arm.method.is_solitary or arm.method.passes_models)
    choosing = any(arm.training.watched and arm.model.trains_in_rounds for arm in alone)
    if trains and choosing and not site.has(Part.VALIDATION):
        yield f"{name} has no validation rows, so a model trained there alone is kept from its last epoch."


def _faults(where: str, columns: Mapping[str, ColumnSummary]) -> Iterator[str]:
    faulty = [name for name, values in columns.items() if values.out_of_range != 0 or values.undeclared != 0]
    for column in faulty[:_MOST_FAULTY]:
        for count, outside, remedy in (
            (columns[column].out_of_range, "range", ""),
            (columns[column].undeclared, "levels", " If the file spells a level another way, add a `map`."),
        ):
            if count != 0:
                some = "some values" if count is None else counted(count, "value")
                yield f"{where}: {some} of {column} outside the {outside} became missing.{remedy}"
    if more := len(faulty[_MOST_FAULTY:]):
        yield f"{where}: {counted(more, 'more column')} had values outside the range or levels. See cohort.csv."


def _spoken_of(site: Description) -> dict[str, ColumnSummary]:
    """Returns the columns for whose faults the site can be named, which needs a hidden count to be above zero."""
    silent = {*site.hiding.covered, *(topic_of(name) for name in site.hiding.rare if name.endswith("/gaps"))}
    return (
        {} if site.too_small else {name: one for name, one in site.columns.items() if column_topic(name) not in silent}
    )


def _hidden_values(summary: SiteSummary) -> Iterator[str]:
    """Yields the faults over all sites together, for the columns in which some site cannot be named."""
    if summary.overall:
        named = set(summary.overall.columns).intersection(*map(_spoken_of, summary.sites.values()))
        others = {name: values for name, values in summary.overall.columns.items() if name not in named}
        yield from _faults("All sites together", others)


def _values(name: str, site: Description) -> Iterator[str]:
    yield from _faults(name, _spoken_of(site))
    if empty := [column for column, values in site.columns.items() if values.missing == site.size]:
        yield f"{name} has no value at all for {listing(empty)}. A column that is wholly missing becomes constant."
