"""The number of events that the models were trained on, against the number of their parameters."""

from fedstudy.methods.method import ALL
from fedstudy.problems import counted, listing
from fedstudy.report.section import Section
from fedstudy.report.sections.patients.flow_section import PatientFlow
from fedstudy.report.table import HIDDEN, Cell, Row, Table
from fedstudy.report.words import grouped, site_name
from fedstudy.runner.planning.sample_size import LEAST_IMAGES, LEAST_PER_PARAMETER, least_events


class EventCounts(Section):
    id, heading = "size", "Sample size"
    least_images, least_per_parameter = LEAST_IMAGES, LEAST_PER_PARAMETER

    @property
    def has_repeats(self) -> bool:
        return PatientFlow(self.view).has_repeats

    def by_site(self) -> Table:
        size, rows = self.view.record.size, []
        for site, events in (size.events | {ALL: size.known}).items():
            cells, is_floor = [HIDDEN] * (1 + bool(size.parameters)), site == ALL and not size.exact
            if events is not None:
                texts = [f"{events:,}", *[size.per_parameter(events)] * bool(size.parameters)]
                cells = [Cell("≥ " * is_floor + text) for text in texts]
            warning = Cell("perhaps too few" if events is None or is_floor else "too few", style="strong")
            cells.append(warning if (events or 0) < least_events(size) else Cell(""))
            rows.append(Row(site_name(site), cells, "total" if site == ALL else ""))
        return Table("Trained at", ["Events", *["Per parameter"] * bool(size.parameters), "Warning"], rows)

    def network_sizes(self) -> str:
        arms = grouped((weights, arm) for arm, weights in self.view.record.size.weights.items())
        each = [f"{counted(weights, 'weight')} in {self.view.named(names)}" for weights, names in arms.items()]
        return f"The network has {listing(each, most=20)}." if each else ""
