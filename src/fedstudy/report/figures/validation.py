"""What validation rows said: against test rows, and as an ensemble's weights."""

from collections.abc import Iterator

from fedstudy.methods.method import ALL
from fedstudy.report.figures import canvas
from fedstudy.report.figures.canvas import Picture
from fedstudy.report.view import View, groups_of
from fedstudy.report.words import capital, metric_name

_TRIAL = ["method", "repeat", "fold", "seed"]


def validation_against_test(view: View) -> Iterator[Picture]:
    validation, tested = view.tables.validation, view.tables.metrics
    if view.record.trials < 2 or not any(arm.settings["training"].get("keep_best") for arm in view.arms.values()):
        return
    metric = view.metric if (validation["metric"] == view.metric).any() else "f1_macro"
    both = validation[validation["metric"] == metric].merge(
        tested[(tested["metric"] == metric) & (tested["site"] == ALL)], on=_TRIAL, suffixes=("_validation", "_test")
    )
    if (both := both.dropna(subset=["value_validation", "value_test"])).empty:
        return
    name = metric_name(metric)
    looks = {arm: canvas.mark(view.arms[arm]) for arm in both["method"]}
    figure, (axes,) = canvas.panels([""], f"Validation {name}", f"Test {name}", keys=looks, height=220, roomy=True)
    values = both[["value_validation", "value_test"]].to_numpy()
    axes.plot(*[[values.min(), values.max()]] * 2, color=canvas.GREY, linewidth=0.6)
    for (arm,), own in groups_of(both, "method").items():
        axes.plot(own["value_validation"], own["value_test"], **looks[arm])
    caption = (
        "Each mark is a trial, on all sites together. Below the line, a model did worse on test rows than on the "
        "validation rows that chose its epoch."
    )
    yield canvas.finished(figure, "validation", f"{capital(name)} on validation and test rows", caption)


def votes(view: View) -> Iterator[Picture]:
    table = view.tables.ensemble[view.tables.ensemble["site"] == ALL]
    if table.empty:
        return
    arms, copies = groups_of(table, "method"), list(table["copy"].unique())
    labels = [canvas.fitted(copy, 150) for copy in copies]
    figure, grid = canvas.panels(
        [arm for (arm,) in arms],
        "Global weight",
        height=max(15 * len(copies), 40),
        left=max(map(canvas.text_width, labels)),
    )
    for ((arm,), own), axes in zip(arms.items(), grid, strict=True):
        axes.axvline(1 / own["copy"].nunique(), color=canvas.GREY, linewidth=0.6)
        places = [copies.index(copy) for copy in own["copy"]]
        axes.plot(own["weight"], places, **canvas.mark(view.arms[arm]))
        axes.set(ylim=(len(copies) - 0.4, -0.6), xlim=(0, None), yticks=[])
        if axes.get_position().x0 == grid[0].get_position().x0:
            axes.set_yticks(range(len(labels)), labels, size=9)
    yield canvas.finished(
        figure, "ensemble", "The copies’ weights", "Each mark is a trial. The line is an equal share."
    )
