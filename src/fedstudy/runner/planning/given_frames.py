"""Decides which of a study's sources each DataFrame stands in for."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

import pandas as pd

from fedstudy.data.source import Source
from fedstudy.problems import Problem, StudyError, listing, suggest
from fedstudy.study.study import Origin

# One table for [source] to deal out, or one for each of some [sites].
Frames = pd.DataFrame | Mapping[str, pd.DataFrame]


def sources_of(origin: Origin) -> dict[str, Source]:
    """Returns the sources that are read, by their keys in the study."""
    if origin.simulate:
        return {"source": origin.source}
    return {f"sites.{name}": source for name, source in origin.sites.items()}


def by_key(data: Frames | None) -> dict[str, pd.DataFrame]:
    """Returns the frames by the keys of the sources that they stand in for."""
    if data is None:
        return {}
    if isinstance(data, pd.DataFrame):
        return {"source": data}
    if isinstance(data, Mapping) and data and all(isinstance(one, pd.DataFrame) for one in data.values()):
        return {f"sites.{name}": frame for name, frame in data.items()}
    cause = "This is neither a pandas DataFrame nor a dict of them by site."
    raise StudyError(Problem("data", cause, "Convert it, or name a file under `path` in the study."))


def frame_problems(frames: Mapping[str, pd.DataFrame], origins: Sequence[Origin]) -> Iterator[Problem]:
    """Yields each way in which a frame would go unread, or be read where the study means other rows."""
    each = list(map(sources_of, origins))
    sites = list(dict.fromkeys(name for origin in origins for name in origin.sites))
    if "source" in frames and sites:
        remedy = f'Give a dict with one for each of {listing(sites)}, such as {{"{sites[0]}": frame}}.'
        yield Problem("data", "The study has [sites], and this is one DataFrame.", remedy)
    elif frames and "source" not in frames and not all(origin.sites for origin in origins):
        remedy = "Give one DataFrame, or replace [simulate] with a [sites.NAME] for each."
        yield Problem("data", "The study deals out one table with [simulate], and this is a dict.", remedy)
    else:
        for key in frames:
            found, name = [own[key] for own in each if key in own], key.removeprefix("sites.")
            if not found:
                yield Problem("data", f'The study has no site "{name}".', suggest(name, sites))
            elif len({repr((one.path, one.sheet, one.url, one.query, one.reader, one.options)) for one in found}) > 1:
                cause = f"The variants read different data under [{key}], and one DataFrame would replace it all."
                yield Problem("data", cause, "Run each variant as a study of its own.")
    for one, other in combinations(frames, 2):
        if frames[one].equals(frames[other]) and any(one in own and other in own for own in each):
            names = listing([key.removeprefix("sites.") for key in (one, other)])
            cause = f"Sites {names} have the same rows, so patients would be at both."
            yield Problem("data", cause, "Give each site its own rows, or deal one table out with [simulate].")
