"""Drafts [simulate] for a single source."""

from collections import Counter

import numpy as np

from fedstudy.codes import code
from fedstudy.data.records import NO_LABEL, Parsed
from fedstudy.data.site_names import site_code
from fedstudy.draft.toml_text import entry, quoted
from fedstudy.problems import Problem, StudyError, counted

MOST_SITES = 4
PATIENTS_A_SITE = 50


def dealing(parsed: Parsed, site_column: str | None) -> tuple[list[str], list[str]]:
    """Returns the lines of [simulate] for a single file, and remarks on them."""
    parsed = parsed.take(parsed.labels != NO_LABEL)
    ids = parsed.lines.tolist() if parsed.ids is None else [code(each) for each in parsed.ids]
    if site_column is None or parsed.sites is None:
        rarest = int(np.bincount(parsed.labels).min())
        sites = max(2, min(MOST_SITES, len(set(ids)) // PATIENTS_A_SITE, rarest // 10))
        lines = [entry("sites", sites, "the file is dealt out to this many simulated sites")]
        lines.append(entry("split", "iid", "at random; label-skew and dirichlet make the sites differ"))
        return lines, [f"The file is dealt at random to {sites} sites; --site-column names real ones."]

    spelt = {site: site_code(site) for site in set(parsed.sites)}
    where = f"Column {quoted(site_column)}"
    count = len(set(spelt.values()) - {""})
    if count < 2 or count > len(ids) / 2:
        cause = f"It has {counted(count, 'different value')} in {counted(len(ids), 'row')}."
        raise StudyError(Problem(where, cause, "Give --site-column the column that names each row's hospital."))
    lines, remarks = [entry("by", site_column, "each of its values is a site")], []
    visits = {(patient, spelt[site]) for patient, site in zip(ids, parsed.sites, strict=True) if site}
    homes = Counter(patient for patient, _ in visits)
    recurring = sum(sites > 1 for sites in homes.values())
    # Few patients are treated at two hospitals, while hospitals that each count from 1 share most ids.
    if recurring:
        choices = ["one-patient", "different-patients"]
        chosen, other = choices[::-1] if recurring > len(visits) / count / 2 else choices
        lines.append(entry("repeated_ids", chosen, f'for an id at several sites; the other choice is "{other}"'))
        remarks.append(
            f"{counted(recurring, 'patient id')} recur at several sites. The draft says repeated_ids = "
            f'"{chosen}"; if that is not what they are, set it to "{other}".'
        )
    return lines, remarks
