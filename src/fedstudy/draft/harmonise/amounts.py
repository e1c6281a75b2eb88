"""Proposes how a file's numbers become the study's: their gaps, their unit and their cuts."""

import numpy as np

from fedstudy.arrays import Floats, Mask
from fedstudy.draft.column_types import FEW, gap_codes, has_stray_zero, sentinels
from fedstudy.draft.harmonise import units
from fedstudy.draft.harmonise.bands import cuts_between
from fedstudy.draft.harmonise.proposal import Offered, Proposal, Target
from fedstudy.draft.toml_text import quoted
from fedstudy.problems import counted, listing


def propose_amounts(target: Target, offered: Offered) -> Proposal:
    """Proposes the entry for a number, or for a category whose levels are ranges."""
    if not offered.is_numeric:
        return Proposal(doubts=["It does not hold numbers."], fits=False)
    values = offered.seen.recorded
    odd = _likely_gaps(values, offered)
    values = values[~np.isin(values, odd)]
    proposal = Proposal(fits=len(np.unique(values)) > 2)
    if len(np.unique(values)) < 2:
        proposal.doubts.append("It has only one value, which may stand for a missing one.")
    elif not proposal.fits and len(values) >= 30:
        proposal.doubts.append("It has only two values, so they may be codes and not amounts.")
    elif offered.seen.cells.labels and not odd:
        proposal.doubts.append("Its values have labels, so they may be codes and not amounts.")
    if len(values):
        _convert(values, target, offered, proposal)
    if target.column.levels:
        _cut(values * proposal.rule.get("multiply", 1), target, proposal)

    gaps: list[str | float] = [*gap_codes([offered.seen], measured=True)]
    if odd:
        said = f"{listing([f'{each:g}' for each in odd])} may stand for a missing value"
        if proposal.doubts or _in_range(np.array(odd), target).any():
            proposal.doubts.append(f"{said}; if not, take it out of `missing`.")
            gaps += map(_whole, odd)
        else:
            proposal.notes.append(f"{said}. Being out of range, it becomes a gap anyway.")
    if offered.seen.says_none:
        proposal.doubts.append('"none" is read as a gap; if it means zero, add map = { none = 0 }.')
    if gaps:
        proposal.rule = {"missing": gaps} | proposal.rule
    assumed = target.unit and not proposal.doubts and not units.split_unit(offered.name, target.unit)[1]
    if assumed:
        proposal.notes.append(f"Its header gives no unit, so it is taken to be in {target.unit}.")
    # Rounded quartiles of many rows single out no patient.
    if (assumed or proposal.doubts) and len(values) >= 20 and not offered.guess.left_out:
        low, high = (float(f"{each:.2g}") for each in np.quantile(values, [0.25, 0.75]))
        proposal.notes.append(f"The middle half of its values is about {low:g} to {high:g}.")
    return proposal


def _whole(number: float) -> float:
    return int(number) if number.is_integer() and abs(number) < 1e15 else number


def _likely_gaps(values: Floats, offered: Offered) -> list[float]:
    distinct = np.unique(values)
    odd = [float(each) for each in sentinels(distinct)]
    if has_stray_zero(distinct[~np.isin(distinct, odd)]):
        odd.append(0.0)
    labelled = [float(value) for value in offered.seen.cells.labels if value.lstrip("-").isdecimal()]
    if len(labelled) <= FEW < len(distinct):
        odd += [value for value in labelled if value in distinct]
    return sorted(set(odd))


def _in_range(values: Floats, target: Target) -> Mask:
    low, high = target.column.range or (-np.inf, np.inf)
    return (low <= values) & (values <= high)


def _misfit(values: Floats, target: Target) -> str | None:
    """Returns why the values seem to be on another scale than the study's, if they do."""
    if target.column.range:
        low, high = target.column.range
        if (outside := 1 - _in_range(values, target).mean()) > 0.1:
            return f"{outside:.0%} of its values are outside the range {low:g} to {high:g}"
        if low >= 0 and np.quantile(values, 0.99) < low + 0.02 * (high - low):
            return f"Its values all lie at the very bottom of the range {low:g} to {high:g}"
    elif found := target.is_banded and cuts_between(list(target.bands.values())):
        shares = np.bincount(np.searchsorted(found[0], values), minlength=len(target.bands)) / len(values)
        if max(shares[0], shares[-1]) > 0.95:
            return f"{shares.max():.0%} of its values fall in one level"
    return None


def _convert(values: Floats, target: Target, offered: Offered, proposal: Proposal) -> None:
    names, wanted = [*target.names, offered.name], target.unit
    given = units.split_unit(offered.name, wanted)[1]
    if given and wanted and (factor := units.factor(given, wanted, names)) != 1:
        said = f"Its header says {quoted(given)}, and the study's unit is {quoted(wanted)}."
        if factor is None:
            proposal.doubts.append(f"{said} Add `multiply`, or convert it in the file if no factor will do.")
            return
        proposal.rule["multiply"] = _whole(factor)
        proposal.doubts.append(said)
        if misfit := _misfit(values * factor, target):
            proposal.doubts.append(f"Even then: {misfit}.")
        return
    if given and not wanted:
        proposal.notes.append(f"Its header says {quoted(given)}; the study states no unit.")
    if misfit := _misfit(values, target):
        proposal.doubts.append(f"{misfit}, so its unit may differ.")
        _suggest_factor(values, target, names, proposal)
    elif outside := int((~_in_range(values, target)).sum()):
        proposal.notes.append(f"Out of range, and so a gap, in {counted(outside, 'row')}.")


def _suggest_factor(values: Floats, target: Target, names: list[str], proposal: Proposal) -> None:
    if (unit := units.read_unit(target.unit or "")) and unit.kind in ("celsius", "fahrenheit"):
        proposal.doubts.append("No factor converts temperatures: convert it in the file.")
        return
    usual = units.usual_factors(target.unit, names)
    fitting = [factor for factor in usual if not _misfit(values * factor, target)]
    fitting.sort(key=lambda factor: -round(float(_in_range(values * factor, target).mean()), 2))
    if fitting:
        proposal.rule["multiply"] = _whole(fitting[0])
        each = [f"{factor:g}" + (f" (from {usual[factor]})" if usual[factor] else "") for factor in fitting]
        proposal.doubts.append(f"It would fit if multiplied by {listing(each, last='or')}.")


def _cut(values: Floats, target: Target, proposal: Proposal) -> None:
    found = cuts_between(list(target.bands.values()))
    if found is None:
        proposal.doubts.append("It holds numbers, but `cuts` needs the study's levels in rising order.")
        return
    cuts, unclear = found
    proposal.rule["cuts"] = [_whole(float(cut)) for cut in cuts]
    if rows := sum(int(band.marks(values).sum()) for band in unclear):
        proposal.doubts.append(
            f"The number in {counted(rows, 'row')} belongs to no level or to two, yet cuts place it."
        )
