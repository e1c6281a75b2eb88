"""Checks [evaluation] against the other tables, and everything that names a site."""

import json
from collections import Counter
from collections.abc import Iterable

from fedstudy.codes import code
from fedstudy.data.schema import Schema, directed_metrics
from fedstudy.evaluation.evaluation_settings import Evaluation, Subgroup
from fedstudy.methods.method import ALL, POOL, Arm
from fedstudy.preprocess.preprocess_settings import uncovered
from fedstudy.problems import Problem, StudyError, suggest
from fedstudy.study.loading.findings import Findings
from fedstudy.study.loading.origin import clashes
from fedstudy.study.privacy_settings import Privacy
from fedstudy.study.study import MEAN, Origin, Study, Variant, is_test_site

MAX_TRIALS = 10_000
MAX_SUBGROUPS = 100
MAX_NAME = 100  # characters, since sites and arms name folders


def check_evaluation(
    evaluation: Evaluation, schema: Schema | None, arms: list[str], findings: Findings, trains: bool
) -> None:
    if findings.sound("evaluation.metric"):
        what = "a metric by which one arm can be better"
        findings.choose("evaluation.metric", evaluation.metric, directed_metrics(schema), what)
    for reference in evaluation.reference or [] if arms else []:
        findings.choose("evaluation.reference", reference, arms, "an arm of this study")
    drawn = 0 if schema and schema.split else evaluation.tested
    if not trains and evaluation.threshold == "youden":
        cause = "A threshold is chosen on training rows, and no arm trains."
        findings.add("evaluation.threshold", cause, "Give the risk at which the model is meant to be used.")
    if trains and drawn == 1:
        findings.add("evaluation.test", "This leaves no patient to train on.", "Give a share below 1, such as 0.2.")
    elif trains and drawn + evaluation.validation >= 1 and findings.sound("evaluation.test"):
        findings.add("evaluation.validation", "With `test`, this leaves no patient to train on.", "Lower one of them.")
    elif evaluation.validation and evaluation.folds > 1:
        findings.add("evaluation.validation", "`folds` already decides the validation rows.", "Remove one of them.")
    trials = evaluation.repeats * evaluation.folds * evaluation.seeds
    if trials > MAX_TRIALS:
        cause = f"Repeats x folds x seeds is {trials:,}, and the limit is {MAX_TRIALS:,}."
        findings.add("evaluation.repeats", cause, "Lower one of them.")
    if schema and not schema.outcome.has_threshold and evaluation.threshold not in (None, 0.5):
        findings.add("evaluation.threshold", "A threshold is only for an outcome of two classes.", "Remove it.")
    if schema and evaluation.horizons and schema.time is None and findings.sound("data.outcome", "data.time"):
        findings.add("evaluation.horizons", 'These are only for data.outcome = "survival".', "Remove them.")
    elif schema and schema.censor_at and max(evaluation.horizons, default=0) > schema.censor_at:
        cause = f"Follow-up ends at data.censor_at = {schema.censor_at:g}, so nothing is known of a later time."
        findings.add("evaluation.horizons", cause, "Lower them, or raise data.censor_at.")
    if (
        evaluation.bootstraps
        and not evaluation.final_fit
        and evaluation.model_copy(update={"bootstraps": None}).most_bootstraps == 0
    ):
        cause = "Optimism is that of a model which every row trains, and this study fits none."
        findings.add("evaluation.bootstraps", cause, "Set evaluation.final_fit = true.")
    if evaluation.expected_auroc and (evaluation.expected_r2 or (schema and schema.outcome.kind != "class")):
        cause = "This is for classes, in place of expected_r2."
        findings.add("evaluation.expected_auroc", cause, "Give only expected_r2.")
    if schema and schema.split and evaluation.leave_one_site_out:
        cause = f"The column {schema.split} already decides the test rows."
        findings.add("evaluation.leave_one_site_out", cause, "Remove this key, or data.split.")
    if schema and findings.sound("data.columns"):
        _check_subgroups(evaluation.subgroups, schema, findings)
    for name in arms:
        if len(name) > MAX_NAME:
            findings.add(f"methods.{name}", f"The name has over {MAX_NAME} characters.", "Shorten it.")


def _check_subgroups(subgroups: list[Subgroup], schema: Schema, findings: Findings) -> None:
    key, levels = "evaluation.subgroups", 0
    for at, (name, cuts) in enumerate((one.column, one.cuts) for one in subgroups):
        if (column := schema.columns.get(name)) is None:
            findings.add(key, f'"{name}" is not in [data.columns].', f"{suggest(name, schema.columns)} Or declare it.")
        elif name in (one.column for one in subgroups[:at]):
            findings.add(key, f'"{name}" is listed twice.', "List it once.")
        elif bool(cuts) == bool(column.levels):
            example = f'Write {{ column = "{name}", cuts = [50, 70] }}, with the upper ends of its bands.'
            findings.add(key, f'"{name}" is a {column.type}.', "Remove its cuts." if cuts else example)
        else:
            levels += len(column.levels) or len(cuts) + 1
    if levels > MAX_SUBGROUPS:
        findings.add(key, f"These make {levels:,} subgroups, and the limit is {MAX_SUBGROUPS}.", "List fewer columns.")


def check_weights_files(variants: list[Variant], findings: Findings) -> None:
    """Refuses two weights files of one name, since the resolved study knows each by its name alone."""
    models = (arm.model for variant in variants for one in variant.possible for arm in one.arms.values())
    files = {model.weights_file for model in models if model.weights_file}
    for name, count in Counter(file.name for file in files).items():
        if count > 1:
            findings.add("model.weights", f"{count} different files are called {name}.", "Rename all but one.")


def check_deployable(study: Study) -> None:
    """Raises StudyError if the study asks for what only a simulation can do."""
    problems: list[Problem] = []
    for (arm, name), count in Counter((arm, folder.name) for arm, folder in study.saved_models).items():
        if count > 1:
            problems.append(
                Problem(f"methods.{arm}.saved", f"{count} folders are called {name}.", "Rename all but one.")
            )
    for variant in study.possible:
        if any(source.has_sql for source in (variant.origin.source, *variant.origin.sites.values())):
            cause = "A study that goes to real hospitals may name no database and hold no SQL."
            problems.append(Problem("source", cause, "Move `url` and `query` to each hospital's own source file."))
        if variant.origin.simulate:
            remedy = "Replace it with the hospitals' names, such as [sites.north]."
            problems.append(Problem("simulate", "Real hospitals cannot be dealt their patients.", remedy))
        elif variant.step.trying and all(arm.method.is_pooled for arm in variant.arms.values()):
            remedy = 'Choose with another, such as method = "fedavg".'
            problems.append(Problem("select.method", "Pooled training is unavailable on real sites.", remedy))
        elif all(arm.method.is_pooled for arm in variant.every_arm.values()):
            remedy = "Add an arm such as fedavg or exact."
            problems.append(Problem("methods", "Pooled training is unavailable on real sites.", remedy))
        if variant.evaluation.leave_one_site_out:
            cause = "While the source is left out, another site would have to hand over its local model."
            problems += (
                Problem(f"methods.{arm.name}.source", cause, 'Use "largest", which every site then approves.')
                for arm in variant.arms.values()
                if arm.method.named_source
            )
    if len({json.dumps(variant.resolved()) for variant in study.variants}) < len(
        {(json.dumps(variant.resolved()), variant.origin.digest()) for variant in study.variants}
    ):
        cause = "Some variants differ only in their source keys, and a real hospital has one source file."
        problems.append(Problem("variants", cause, "Remove those variants."))
    if problems:
        raise StudyError(*problems)


def check_sites(
    sites: list[str] | None, origin: Origin, evaluation: Evaluation, arms: Iterable[Arm], findings: Findings
) -> None:
    """Checks the sites' names and the keys that use them. `sites` is None until the data has named them."""
    training = None
    if sites is not None:
        key = "sites" if origin.simulate is None else "simulate.by"
        remedy = "Rename it." if origin.simulate is None else "Rename it with a `map` in [source.columns]."
        for site in sites:
            if code(site) in (MEAN, ALL, POOL, "") or len(site) > MAX_NAME:
                cause = f'"{site[:MAX_NAME]}" cannot name a site: it is blank, too long or a word of the results.'
                findings.add(key, cause, remedy)
        for one, other in clashes(sites):
            findings.add(key, f'"{one}" and "{other}" are the same site name.', remedy)
        for site in evaluation.test_sites:
            if code(site) not in map(code, sites):
                findings.add("evaluation.test_sites", f'There is no site "{site}".', suggest(site, sites))
        training = [site for site in sites if not is_test_site(site, origin, evaluation)]
        if not training and evaluation.test < 1:
            findings.add("evaluation.test_sites", "No site is left to train.", "Remove one from the list.")
    for arm in arms:
        findings.add_all(arm.method.problems(arm.model, training or None), f"methods.{arm.name}")


def with_site_signal(evaluation: Evaluation, schema: Schema | None, privacy: Privacy, findings: Findings) -> Evaluation:
    """Has a study of images tell its sites apart unless it says otherwise, and refuses that where it cannot be done."""
    key, has_images = "evaluation.tell_sites_apart", schema is None or bool(schema.modality.image)
    if "tell_sites_apart" not in evaluation.model_fields_set:
        return evaluation.model_copy(update={"tell_sites_apart": has_images and not privacy.dp})
    if evaluation.tell_sites_apart and not has_images:
        findings.add(key, "Sites are told apart by their images, and this study has none.", "Remove it.")
    elif evaluation.tell_sites_apart and privacy.dp:
        findings.add_all([uncovered(key, "This releases exact means of each site's images")])
    return evaluation
