"""The table of events per parameter."""

from fedstudy.methods.method import ALL
from fedstudy.problems import counted, listing
from fedstudy.report.table import HIDDEN, Cell, Row, Table
from fedstudy.report.view import View, site_name
from fedstudy.runner.planning.sample_size import least_events


def events_table(view: View) -> Table:
    size, rows = view.record.size, []
    for site, events in (size.events | {ALL: size.known}).items():
        cells = [HIDDEN] * (1 + bool(size.parameters))
        if events is not None:
            floor = "≥ " * (site == ALL and not size.exact)
            texts = [f"{events:,}", *[size.per_parameter(events)] * bool(size.parameters)]
            cells = [Cell(floor + text) for text in texts]
        unsure = events is None or (site == ALL and not size.exact)
        few = (
            Cell("perhaps too few" if unsure else "too few", style="strong")
            if (events or 0) < least_events(size)
            else Cell("")
        )
        rows.append(Row(site_name(site), [*cells, few], "total" if site == ALL else ""))
    return Table("Trained at", ["Events", *["Per parameter"] * bool(size.parameters), "Warning"], rows)


def network_sizes(view: View) -> str:
    arms: dict[int, list[str]] = {}
    for arm, weights in view.record.size.weights.items():
        arms.setdefault(weights, []).append(arm)
    each = [f"{counted(weights, 'weight')} in {view.named(names)}" for weights, names in arms.items()]
    return f"The network has {listing(each, most=20)}." if each else ""
