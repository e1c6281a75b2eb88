"""Class folders as the manifest that they stand for: [SITE/][PART/]CLASS/.../FILE."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fedstudy.codes import code
from fedstudy.data.imaging.listing import Listing
from fedstudy.data.modalities import PATH
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.problems import Problem, StudyError, counted, listing, nearest

PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
PARTS |= dict.fromkeys(("val", "valid", "validation"), "validation")


def folder_manifest(
    root: Path, found: Listing, schema: Schema, source: Source, site_column: str | None
) -> pd.DataFrame:
    if schema.value_names:
        remedy = f"Name a manifest, with the columns `path` and {listing(list(schema.outcome_columns.values()))}."
        raise StudyError(Problem(str(root), "Folders can only say which class an image is in.", remedy))
    levels = [name for name in (site_column, schema.split, schema.label) if name]
    layout = "/".join(["SITE"] * bool(site_column) + ["PART"] * bool(schema.split) + ["CLASS", "FILE"])
    if not found.images:
        raise StudyError(Problem(str(root), "The folder holds no image.", f"Lay it out as {layout}."))
    if loose := [path.as_posix() for path in found.images if len(path.parts) <= len(levels)]:
        cause = f"{counted(len(loose), 'image')} with no class folder: {listing(loose, most=3)}."
        raise StudyError(Problem(str(root), f"It has {cause}", f"Lay it out as {layout}, or name a manifest."))
    frame = pd.DataFrame([path.parts[: len(levels)] for path in found.images], columns=levels)
    if schema.split:
        frame[schema.split] = [PARTS.get(code(name), name) for name in frame[schema.split]]
    if schema.pool_column:
        frame[source.origin(schema.pool_column)] = holding_folders(root, found.images, len(levels), schema.pool_column)
    if problems := list(_unknown_classes(root, sorted(set(frame[schema.label])), schema, source)):
        raise StudyError(*problems)
    return frame.assign(**{PATH: [path.as_posix() for path in found.images]})


def holding_folders(root: Path, paths: list[Path], above: int, column: str) -> list[str]:
    """Returns the folder of each file, which stands for the column that images are pooled by.

    So many levels of folders `above` those have other meanings.
    """
    if loose := [path.as_posix() for path in paths if len(path.parts) <= above + 1]:
        cause = f"Images are pooled by {column}, and {listing(loose, most=3)} lie in no folder for one."
        raise StudyError(Problem(str(root), cause, f'Give each {column} a folder, or name a manifest with "{column}".'))
    return [path.parent.as_posix() for path in paths]


def _unknown_classes(root: Path, folders: list[str], schema: Schema, source: Source) -> Iterator[Problem]:
    rule = source.rule(schema.label)
    known = set(map(code, [*schema.outcome.strata, *rule.map, *rule.missing, *source.missing]))
    unknown = [name for name in folders if code(name) not in known]
    if unknown and not schema.split and all(code(name) in PARTS for name in unknown):
        remedy = 'To use that split, add split = "part" to [data].'
        yield Problem(str(root), f"Its folders {listing(unknown)} are parts of a split, not classes.", remedy)
    elif unknown:
        guess = nearest(unknown[0], schema.outcome.strata) if len(unknown) == 1 else None
        remedy = f'Did you mean "{guess}"? ' if guess else ""
        remedy += f"List each in data.classes, or under `map` or `missing` in source.columns.{schema.label}."
        names = listing([f'"{name}"' for name in unknown])
        yield Problem(str(root), f"No class of the study has the name of the folder {names}.", remedy)
