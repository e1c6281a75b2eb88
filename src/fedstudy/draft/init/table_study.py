"""`fedstudy init`: drafts a commented study from the data alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedstudy.arrays import Ints
from fedstudy.codes import code
from fedstudy.data.cells import is_number
from fedstudy.data.readers.blanks import blank_may_mean_no
from fedstudy.data.readers.files.redcap import GROUP
from fedstudy.data.readers.parse import Parser
from fedstudy.data.records import NO_LABEL, Parsed, Part
from fedstudy.data.schema import MAX_COLUMNS, Schema
from fedstudy.data.source import UNANSWERED, Source
from fedstudy.draft.column_types import Guess, joined_zeros
from fedstudy.draft.dictionary import read_dictionary
from fedstudy.draft.init import leaks
from fedstudy.draft.init.between_sites import differs_at_a_site, other_unit
from fedstudy.draft.init.class_label import refuse_other_spellings
from fedstudy.draft.init.dealing import dealing
from fedstudy.draft.init.follow_up import without_other_events
from fedstudy.draft.init.image_study import ImagingDraft
from fedstudy.draft.init.manifest_columns import files_listed
from fedstudy.draft.init.outcome_guess import Asked, DraftedOutcome, guess_outcome
from fedstudy.draft.init.patients import guess_patient, may_be_patient, repeated_in
from fedstudy.draft.init.slide_study import can_pool, in_folders, in_manifests, with_any_slides
from fedstudy.draft.numerals import wide_range
from fedstudy.draft.toml_text import Draft, comment, entries_of, entry, key, plain, quoted, training
from fedstudy.draft.whole_tables import File, guess_features, place_keys, read_files, reading_keys, relative, seen_in
from fedstudy.problems import Problem, StudyError, counted, listing

RESERVED_SITES = ("mean", "all", "holdout", "pooled")


def draft_study(
    data: Sequence[Path],
    label: str | None,
    out: Path,
    site_column: str | None = None,
    patient: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    patient_pattern: str | None = None,
    dictionary: Path | None = None,
    asked: Asked | None = None,
) -> Draft:
    """Drafts a study. Several files are several sites, and their paths are relative to the folder of `out`."""
    asked = asked or Asked()
    roles = {"--label": label, "--site-column": site_column, "--patient": patient} | asked.named()
    named = {option: name for option, name in roles.items() if name is not None}
    reading = reading_keys(encoding, sheet, _faults_of_request(data, named))
    pattern = {"patient_pattern": patient_pattern} if patient_pattern else {}
    if all(path.is_dir() for path in data):
        if patient:
            raise StudyError(Problem("--patient", "Folders have no columns.", "Give --patient-pattern, or a manifest."))
        if asked not in (Asked(), Asked("class")):
            raise StudyError(Problem("--outcome", "Folders can only hold classes.", "Name a manifest."))
        draft = with_any_slides(ImagingDraft.of_folders(data, site_column), in_folders(data))
        return _of_images(draft, data, pattern, out)
    if label is None:
        raise StudyError(Problem("--label", "A table or manifest needs this.", "Name the column of the outcome."))
    files = read_files(data, reading, named.values(), named, MAX_COLUMNS)
    if listed := files_listed(files[0], data[0].parent):
        draft = ImagingDraft.of_manifests(listed, files, label, patient, site_column, asked)
        draft = with_any_slides(draft, in_manifests(data, files, listed.images))
        return _of_images(draft, data, reading | pattern, out)
    if patient_pattern:
        raise StudyError(Problem("--patient-pattern", "This table names no images.", "Give --patient instead."))

    def spelt(name: str | None) -> str | None:
        return None if name is None else files[0].spellings[code(name)]

    taken = {code(name) for name in named.values()}
    groups = files[0].columns.get(code(GROUP)) if len(files) == 1 and code(GROUP) not in taken else None
    complete = groups is not None and np.count_nonzero(groups.counts) > 1 and groups.filled[groups.cells.rows].all()
    if site_column is None and complete:  # REDCap's data access groups are the sites
        site_column, taken = GROUP, taken | {code(GROUP)}
    files = [file.divided_by(site_column) if site_column else file for file in files]
    if dictionary is None and files[0].table.from_redcap:
        beside = [path for path in data[0].parent.glob("*.csv") if "dictionary" in path.name.casefold()]
        dictionary = beside[0] if len(beside) == 1 else None
    fields = read_dictionary(dictionary, encoding) if dictionary else {}
    outcome = guess_outcome(spelt(label) or label, files, fields, asked, taken)
    taken |= {code(column.name) for column in outcome.columns}
    ids = Guess(spelt(patient) or patient) if patient else guess_patient(files, taken)
    features = guess_features(files, taken | ({code(ids.name)} if ids else set()), fields)
    if ids and ids.left_out:
        features, ids = [ids, *features], None
    plan = _Plan(dict(zip(_site_names(data), files, strict=True)), reading, outcome, ids, spelt(site_column), features)
    parsed = plan.parse()
    by_site = {site: file.labels[own] for site, (file, own) in plan.rows_by_site(parsed).items()}
    refuse_other_spellings(outcome.label, by_site)
    plan = plan.judged(outcome.as_classes(parsed))
    paths = dict(zip(plan.files, (place_keys(path, out) for path in data), strict=True))
    dealt, advice = dealing(parsed[0], plan.site_column) if len(files) == 1 else ([], [])
    if dictionary:
        advice.append(f"The kinds of the columns and the names of their levels are from {dictionary.name}.")
    elif files[0].table.from_redcap:
        advice.append("Give --dictionary the project's data dictionary, so that no code is taken for a number.")
    patients = sum(len(each.labels) if each.ids is None else len(set(each.ids)) for each in parsed)
    text = plan.text(paths, dealt) + training(patients, outcome.kind, outcome.horizon)
    return Draft(text, plan.remarks() + advice + plan.questions())


def _of_images(draft: ImagingDraft, data: Sequence[Path], keys: dict[str, Any], out: Path) -> Draft:
    draft.source |= keys
    parsed, places = draft.read(data), entries_of(draft.source)
    if "pool" not in draft.keys and can_pool(draft, parsed):
        advice_to_pool = 'For one prediction for each patient, add pool = "patient" to [data].'
        draft.remarks.append(f"A patient's images all have one outcome. {advice_to_pool}")
    if len(data) > 1:
        places = ["\n[source]", *places] if places else []
        for site, path in zip(_site_names(data), data, strict=True):
            places += [f"\n[sites.{key(site)}]", entry("path", relative(path, out))]
        return Draft(draft.text(parsed, places), draft.remarks)
    dealt, advice = dealing(parsed[0], draft.site_column)
    places = ["\n[source]", entry("path", relative(data[0], out)), *places, "\n[simulate]", *dealt]
    return Draft(draft.text(parsed, places), draft.remarks + advice)


def _faults_of_request(data: Sequence[Path], named: dict[str, str]) -> Iterator[Problem]:
    if not data:
        yield Problem("DATA", "No file is given.", "Name one table, or one for each site.")
    if len({path.resolve() for path in data}) < len(data):
        yield Problem("DATA", "A file is given twice.", "Name each site's file once.")
    if len(data) > 1 and "--site-column" in named:
        yield Problem("--site-column", "With several files, each file is a site.", "Leave it out, or give one file.")
    if len(set(map(code, named.values()))) < len(named):
        yield Problem(listing(list(named)), "Two name the same column.", "Give each its own.")


def _site_names(data: Sequence[Path]) -> list[str]:
    """Names the sites after their files, or after their folders if the files are all named alike."""
    alike = len(data) > 1 and len({path.stem for path in data}) == 1
    names: list[str] = []
    for path in data:
        stem = path.resolve().parent.name if alike else path.stem
        base = re.sub(r"[^\w-]+", "_", stem).strip("_")[:60] or "site"
        name, number = base, 1
        while code(name) in (*RESERVED_SITES, *map(code, names)):
            number += 1
            name = f"{base}_{number}"
        names.append(name)
    return names


def _declared(guess: Guess) -> dict[str, Any]:
    if guess.levels:
        return {"type": "category", "levels": plain(guess.levels)}
    return {"type": "number"} | ({"range": guess.range} if guess.range else {})


def _could_be_a_time(guess: Guess) -> bool:
    """Says whether a column could hold times. A few whole years are drafted as levels, so those count too."""
    return len(guess.levels) != 2 and all(map(is_number, guess.levels))


@dataclass(frozen=True)
class _Plan:
    files: dict[str, File]  # by site
    reading: dict[str, Any]  # keys of [source] from the command
    outcome: DraftedOutcome
    patient: Guess | None
    site_column: str | None
    features: list[Guess]
    lookalike: Sequence[str] = ()  # columns which show that patients repeat, where none is their id

    @property
    def predictors(self) -> list[Guess]:
        predictors = [guess for guess in self.features if not guess.left_out]
        if not predictors:
            reasons = listing([f"{quoted(guess.name)} ({guess.left_out})" for guess in self.features])
            cause = f"No column can be a feature: {reasons}." if reasons else "It has no column but the label."
            raise StudyError(Problem("DATA", cause, "Add columns that were known before the outcome."))
        if len(predictors) > MAX_COLUMNS:
            cause = f"It has {len(predictors):,} features, and the limit is {MAX_COLUMNS:,}."
            raise StudyError(Problem("DATA", cause, "Export fewer columns."))
        return predictors

    def rules(self, file: File, asking: bool = True) -> dict[str, dict[str, Any]]:
        """Returns a file's [source.columns].

        Without `asking`, a blank that may mean no does, and any other is a gap.
        """
        rules: dict[str, dict[str, Any]] = {}
        for guess in (*self.outcome.columns, *self.predictors):
            seen = file.columns.get(code(guess.name))
            if seen is None:
                rules[guess.name] = {"absent": True}
                continue
            asks = guess.no and not file.table.from_redcap and blank_may_mean_no(seen.cells, seen.sites)
            missing = [each for each in guess.missing if seen.cells.among({code(each)}).any()]
            rule = {
                "missing": missing,
                "map": guess.map | joined_zeros(guess, seen),
                "blank": (asks and (UNANSWERED if asking else guess.no)) or (asking and guess.blank),
            }
            if any(rule.values()):
                rules[guess.name] = {name: value for name, value in rule.items() if value}
        return rules

    def parse(self) -> list[Parsed]:
        """Reads the files as the study will, so that a draft that would not run is never offered."""
        columns = {guess.name: _declared(guess) for guess in self.predictors}
        patient = self.patient.name if self.patient else None
        schema = Schema.model_validate(self.outcome.data() | {"patient": patient, "columns": columns})
        parsed = []
        for file in self.files.values():
            source = Source.model_validate(file.decimal_key | {"columns": self.rules(file, asking=False)})
            parsed.append(Parser(schema, source, self.site_column, labelled=True).parse(file.table))
        return parsed

    def judged(self, parsed: list[Parsed]) -> "_Plan":
        """Gives numbers a range, leaves out what would mislead, and looks for patients who repeat with no id."""
        rows = self.rows_by_site(parsed)
        columns = [self._judge(guess, at, parsed, rows) for at, guess in enumerate(self.predictors)]
        columns = without_other_events(columns)
        by_name = {guess.name: guess for guess in columns}
        places = [at for at, guess in enumerate(columns) if not guess.left_out]
        found = (repeated_in(file.features[:, places], file.labels) for file in parsed if not self.patient)
        lookalike = [columns[places[at]].name for at in next(filter(None, found), ())]
        amounts = {site: file.values[own, 0] for site, (file, own) in rows.items() if file.values is not None}
        if sites := other_unit(amounts):
            what = "Its time" if self.outcome.label.levels else "It"
            self.outcome.label.checks.append(f"{what} differs {sites}. If their units differ, convert one.")
        return replace(self, features=[by_name.get(guess.name, guess) for guess in self.features], lookalike=lookalike)

    def _judge(self, guess: Guess, at: int, parsed: list[Parsed], rows: dict[str, tuple[Parsed, Ints]]) -> Guess:
        is_category = bool(guess.levels)
        if not is_category:
            everywhere = np.concatenate([file.features[:, at] for file in parsed])
            guess = replace(guess, range=wide_range(guess.name, everywhere))
        labelled = ((one.features[one.labels != NO_LABEL, at], one.labels[one.labels != NO_LABEL]) for one in parsed)
        recorded = [(values, labels) for values, labels in labelled if not np.isnan(values).all()]
        if not recorded:
            return replace(guess, left_out="no row with a label has it")
        values, labels = map(np.concatenate, zip(*recorded, strict=True))
        if len(guess.levels) > 1 and set(map(code, guess.levels)) <= {code(part.name) for part in Part}:
            advice = f"it marks a split; to use that split, add split = {quoted(guess.name)} to [data]"
            return replace(guess, left_out=advice)
        by_site = {site: file.features[own, at] for site, (file, own) in rows.items()}
        if reason := leaks.gives_away(values, labels, is_category) or differs_at_a_site(by_site, is_category):
            return replace(guess, left_out=reason)
        label = self.outcome.label
        if label.levels and _could_be_a_time(guess) and leaks.is_follow_up(guess.name, label.name, values, labels):
            return replace(guess, left_out=leaks.FOLLOW_UP)
        if leaks.is_suspect(values, labels, is_category):
            check = "It predicts the label unusually well; remove it if it was not known beforehand."
            return replace(guess, checks=[*guess.checks, check])
        return guess

    def rows_by_site(self, parsed: list[Parsed]) -> dict[str, tuple[Parsed, Ints]]:
        """Returns each site's file, and its rows there."""
        sites, names = next(iter(self.files.values())).sites, parsed[0].sites
        if sites is None or names is None:
            return {site: (file, np.arange(len(file.lines))) for site, file in zip(self.files, parsed, strict=True)}
        order = np.argsort(sites, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(sites[order])) + 1)
        return {min(names[rows]): (parsed[0], rows) for rows in groups}

    def questions(self) -> list[str]:
        asked = [quoted(guess.name) for guess in (*self.outcome.columns, *self.predictors) if guess.no]
        question = f"Decide what a blank means in {listing(asked, most=12)}: no, or not recorded. "
        questions = [question + f'The study runs once each blank = "{UNANSWERED}" is answered.'] if asked else []
        if self.lookalike:
            shared = f"Many rows share their {listing(list(map(quoted, self.lookalike)))} and label with another"
            remedy = f'The study runs once patient = "{UNANSWERED}" is answered.'
            questions.append(f"{shared}, as one patient's would, and no column says who is who. {remedy}")
        return questions

    def text(self, paths: dict[str, dict[str, Any]], dealing: list[str]) -> str:
        lines = [
            comment("Drafted from the data alone. Keep only the columns that are known before the outcome."),
            entry("name", f"Predicting {self.outcome.label.name}"),
            "\n[data]",
            *self.outcome.lines(),
        ]
        if self.patient:
            lines.append(entry("patient", self.patient.name, "a patient's rows stay on one side of every split"))
        elif self.lookalike:
            lines.append(entry("patient", UNANSWERED, "name the id column, or delete this if no patient repeats"))
        advice = "The features. A number outside its range is taken for a slip; narrow those that you can."
        lines += ["\n[data.columns]", comment(advice)]
        lines += [entry(guess.name, _declared(guess), " ".join(guess.checks)) for guess in self.predictors]
        if left_out := [guess for guess in self.features if guess.left_out]:
            lines.append("\n# Left out:")
            lines += [comment(f"{key(guess.name)}: {guess.left_out}.") for guess in left_out]

        if len(self.files) > 1 and self.reading:
            lines += ["\n[source]", *entries_of(self.reading)]
        for site, file in self.files.items():
            table = f"sites.{key(site)}" if len(self.files) > 1 else "source"
            keys = paths[site] | (self.reading if len(self.files) == 1 else {}) | file.decimal_key
            lines += [f"\n[{table}]", *entries_of(keys)]
            if rules := self.rules(file):
                lines.append(f"[{table}.columns]")
                lines += [entry(name, rule, self._note(name, rule)) for name, rule in rules.items()]
        if dealing:
            lines += ["\n[simulate]", *dealing]
        return "\n".join(lines) + "\n\n"

    def _note(self, name: str, rule: dict[str, Any]) -> str:
        if rule.get("blank") == UNANSWERED:
            no = next(guess.no for guess in (*self.outcome.columns, *self.predictors) if guess.name == name)
            return f'What does a blank mean? Write {quoted(str(no))} for no, or "" for not recorded'
        if "absent" in rule:
            return "this file has no such column"
        return "taken to mean not recorded" if set(rule) == {"missing"} else ""

    def remarks(self) -> list[str]:
        reasons: dict[str, list[str]] = {}
        for guess in self.features:
            if guess.left_out:
                reasons.setdefault(guess.left_out, []).append(quoted(guess.name))
        remarks = [f"Left out {listing(names, most=12)}: {reason}." for reason, names in reasons.items()]
        files = list(self.files.values())
        if not self.patient and (ids := [quoted(each.name) for each in self.features if may_be_patient(each, files)]):
            remarks.append(f"Values of {listing(ids)} repeat. If they are patients, draft again with --patient.")
        checks: dict[str, list[str]] = {}
        for guess in (*self.outcome.columns, *([self.patient] if self.patient else []), *self.predictors):
            gaps = [f"Read as a gap: {listing(list(map(quoted, guess.missing)))}."] if guess.missing else []
            seen = seen_in(files, guess.name)
            zeros = ["Codes such as 1 and 01 are taken to be one."] * any(joined_zeros(guess, each) for each in seen)
            for check in guess.checks + gaps + zeros:
                checks.setdefault(check, []).append(quoted(guess.name))
        remarks += [f"Check {listing(names, most=12)}. {check}" for check, names in checks.items()]
        for site, file in self.files.items():
            if absent := [quoted(name) for name, rule in self.rules(file).items() if "absent" in rule]:
                remarks.append(f"Site {site} lacks {listing(absent)}, marked absent; `from` matches another name.")
            unnamed = [file.table.columns[at] for at, name in enumerate(file.table.header) if not code(name)]
            if count := sum(any(cells.texts.to_pylist()) for cells in unnamed):
                remarks.append(f"Left out {counted(count, 'column')} with no name in {file.table.name}.")
        remarks.append("Only you know which columns were recorded after the outcome: remove any that remain.")
        return remarks
