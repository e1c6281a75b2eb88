"""Opens the saved models that a study tests, and says what a reader must know of any given model."""

from collections.abc import Iterator

from fedstudy.codes import code
from fedstudy.methods.method import Arm
from fedstudy.models.predictor import Predictor
from fedstudy.predict.model_folder import read_files
from fedstudy.predict.saved_model import load_model
from fedstudy.problems import counted, listing
from fedstudy.results.site_summary import SiteSummary


def saved_predictor(arm: Arm) -> Predictor | None:
    """Returns the saved model that this arm tests, if any. Raises StudyError if its files are damaged."""
    return load_model(folder).predictor if (folder := arm.method.saved_folder) else None


def about_given_models(summary: SiteSummary) -> Iterator[str]:
    variant = summary.variant
    counts = [summary.overall] if summary.overall else summary.sites.values()
    lacking = [one.excluded.get("incomplete", 0) for one in counts] + [summary.undealt.get("incomplete", 0)]
    if any(count != 0 for count in lacking):
        rows = "Some rows" if None in lacking else counted(sum(filter(None, lacking)), "row")
        remedy = " A formula can take `fill` instead." * any(arm.is_given for arm in variant.arms.values())
        yield (
            f"{rows} with no value for {listing(variant.schema.required, last='or')} had to be left out of every arm. "
            f"If such patients differ from the rest, the results do not hold for them.{remedy}"
        )
    for arm in variant.arms.values():
        trained = map(code, read_files(folder)[0].sites) if (folder := arm.method.saved_folder) else ()
        if same := sorted(set(trained) & set(map(code, summary.tested))):
            names = [site for site in summary.tested if code(site) in same]
            yield (
                f"The model of arm {arm.name} was trained at {listing(names)}. If it has seen these patients, its "
                "results flatter it, and are no validation."
            )
