"""Drafts [simulate] for a single source."""

import numpy as np
import pandas as pd

from fedstudy.arrays import count_distinct
from fedstudy.data.cohort.admission import ranks
from fedstudy.data.records import NO_LABEL, Parsed
from fedstudy.data.site_names import site_code
from fedstudy.draft.toml_text import entry, quoted
from fedstudy.problems import Problem, StudyError, counted

MOST_SITES = 4
PATIENTS_A_SITE = 50


def dealing(parsed: Parsed, site_column: str | None) -> tuple[list[str], list[str]]:
    """Returns the lines of [simulate] for a single file, and remarks on them."""
    labelled = parsed.labels != NO_LABEL
    ids = np.arange(labelled.sum()) if parsed.ids is None else ranks(parsed.ids[labelled])
    if site_column is None or parsed.sites is None:
        rarest = int(np.bincount(parsed.labels[labelled]).min())
        sites = max(2, min(MOST_SITES, count_distinct(ids) // PATIENTS_A_SITE, rarest // 10))
        lines = [entry("sites", sites, "the file is dealt out to this many simulated sites")]
        lines.append(entry("split", "iid", "at random; label-skew and dirichlet make the sites differ"))
        return lines, [f"The file is dealt at random to {sites} sites; --site-column names real ones."]

    places, spellings = pd.factorize(parsed.sites[labelled])
    site_of, codes = pd.factorize(np.array([site_code(site) for site in spellings], dtype=object))
    where = f"Column {quoted(site_column)}"
    count = len(set(codes) - {""})
    if count < 2 or count > len(ids) / 2:
        cause = f"It has {counted(count, 'different value')} in {counted(len(ids), 'row')}."
        raise StudyError(Problem(where, cause, "Give --site-column the column that names each row's hospital."))
    lines, remarks = [entry("by", site_column, "each of its values is a site")], []
    visits = pd.unique((ids * len(codes) + site_of[places])[(spellings != "")[places]])
    recurring = int((np.bincount(visits // len(codes)) > 1).sum())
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
