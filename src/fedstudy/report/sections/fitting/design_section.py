"""How a variant was run, from its resolved settings."""

import json
from typing import Any

from fedstudy.problems import counted, listing
from fedstudy.report.classification.threshold_section import rule
from fedstudy.report.table import Cell, Row, Table
from fedstudy.report.view import Arm, View

_WHAT_ARMS_DO = {
    "majority": "No model: it predicts the class shares of the training rows.",
    "local": "Each hospital trains a model on its own rows.",
    "pooled": "One model is trained on all rows in one place, which only a simulation can do.",
    "transfer": "One hospital trains a model, and each of the others fine-tunes a copy on its own rows.",
    "fedavg": "Federated: in each round, hospitals train a shared model and their changes are averaged.",
    "fedprox": "Federated, as fedavg, with a penalty that holds each hospital near the shared model.",
    "scaffold": "Federated, as fedavg, with each hospital’s steps corrected for how its patients differ.",
    "fedopt": "Federated, as fedavg, with the averaged change passed through an optimiser.",
    "incremental": "Federated: one model visits the hospitals in turn, and each trains it further.",
    "ensemble": "Federated: each hospital fine-tunes a copy of a shared model, and the copies vote with weights.",
    "exact": "Federated: hospitals send only sums, which give the same model as pooling their rows.",
}
_IMAGES = {"image": "Each record’s picture, and no column.", "volume": "Each record’s scan, and no column."}
_RECIPE = {"model": "Model", "training": "Training", "preprocess": "Preprocessing"}


def design(view: View) -> dict[str, str]:
    """By heading."""
    data, seed = view.settings["data"], view.settings["seed"]
    outcome = f"{data['label']}, with the classes {listing(view.classes, most=20)}."
    if len(view.classes) == 2:
        outcome += f" A case is a record of class {view.classes[1]}."
    usual = _usual(view)
    return {
        "Sites": _sites(view),
        "Outcome": f"{outcome} {rule(view)}",
        "Features": _IMAGES.get(view.kind) or f"{counted(len(data['columns']), 'column')}.",
        "Splits": _splits(view),
        "Trials": f"{_trials(view)} The study’s seed is {seed}.",
        **({"Selection": "The settings below hold the winners."} if view.stages else {}),
        **{heading: spelt(_in_use(usual.settings[key])) for key, heading in _RECIPE.items() if usual.settings[key]},
        "Saved models": saved_models(view),
    }


def saved_models(view: View) -> str:
    if view.settings["evaluation"]["final_fit"]:
        return "Trained once more, on every row of the training sites."
    return f"Those of the first trial{', with no training site left out' if view.leaves_sites_out else ''}."


def arms_table(view: View) -> Table:
    usual, rows = _usual(view), []
    for arm in view.arms.values():
        method = dict(arm.settings["method"])
        does = _WHAT_ARMS_DO.get(method["type"], "Federated.")
        if arm.kind != "majority":
            method |= {f"{key}.{name}": value for key in _RECIPE for name, value in _changes(arm, usual, key).items()}
        rows.append(Row(arm.name, [Cell(does, style="prose"), Cell(spelt(method), style="prose")]))
    return Table("Arm", ["What it is", "Its own settings"], rows)


def distortions(view: View) -> list[str]:
    """Why some arms' risks cannot be taken at their word."""
    causes: dict[str, list[str]] = {}
    for arm in (arm for arm in view.arms.values() if arm.kind != "majority"):
        training = arm.settings["training"]
        reweighted = training.get("loss", "cross_entropy") != "cross_entropy" or training.get("class_weights")
        for cause, applies in {
            "The focal or hinge loss, or class weights": reweighted,
            "Balancing without the prior correction": arm.balance and not arm.balance["prior_correction"],
            "Naive Bayes": arm.settings["model"]["type"] == "naive_bayes",
        }.items():
            if applies:
                causes.setdefault(cause, []).append(arm.name)
    return [
        f"{cause}, as used by {view.named(arms)}, can distort predicted risks even where patients are ranked well."
        for cause, arms in causes.items()
    ]


def _changes(arm: Arm, usual: Arm, key: str) -> dict[str, Any]:
    own, theirs = _in_use(arm.settings[key]), _in_use(usual.settings[key])
    # A setting that this arm lacks is switched off, unless its model has no such setting.
    off = [name for name in theirs if name not in own and (name == "balance" or arm.settings[key].get(name, 0) is None)]
    return {name: value for name, value in own.items() if value != theirs.get(name)} | dict.fromkeys(off)


def _usual(view: View) -> Arm:
    """The arm whose settings the others' are told apart from."""
    return min(view.arms.values(), key=lambda arm: arm.kind == "majority")


def _sites(view: View) -> str:
    simulate, text = view.settings["simulate"], f"{counted(len(view.record.sites), 'site')}"
    if simulate is None:
        text += ", each read from its own source."
    elif not view.dealt:
        text += f", made from one source by its column {simulate['by']}."
    else:
        detail = {"label-skew": f", ks = {simulate['ks']}", "dirichlet": f", alpha = {simulate['alpha']}"}
        text += f", dealt at random from one source (split = {simulate['split']}{detail.get(simulate['split'], '')})."
    if points := (simulate or {}).get("histogram_shift"):
        text += f" Their intensities were bent by random rising curves of {listing(points, most=20)} control points."
    untrained = [site for site in view.tested if site not in view.training]
    return text + (f" Tested on, but never trained on: {listing(untrained)}." if untrained else "")


def _splits(view: View) -> str:
    evaluation, column = view.settings["evaluation"], view.settings["data"]["split"]
    if column:
        text = f"The column {column} fixes the split."
    elif view.leaves_sites_out:
        text = (
            "Each training site is left out in turn. Every arm, with its preprocessing, is fitted without that site "
            "and tested on all its records."
        )
    elif evaluation["test"]:
        drawn = "afresh in each repeat" if evaluation["repeats"] > 1 else "once"
        text = f"{evaluation['test'] * 100:g}% of each training site’s patients are drawn for testing, {drawn}."
    else:
        text = "No patient of a training site is set aside for testing."
    if evaluation["folds"] > 1:
        text += f" Validation rotates through the rest in {evaluation['folds']} folds."
    elif evaluation["validation"] and not column:
        text += f" {evaluation['validation'] * 100:g}% of a training site’s patients are for validation."
    return text


def _trials(view: View) -> str:
    factors = (counted(view.settings["evaluation"][f"{noun}s"], noun) for noun in ("repeat", "fold", "seed"))
    return f"{counted(view.record.trials, 'trial')} of each arm: {' × '.join(factors)}."


def _in_use(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in settings.items()
        if value is not None
        and (not name.startswith("focal_") or settings["loss"] == "focal")
        and (name != "smoothing" or settings["encode"] == "target")
        and (name != "neighbours" or settings["method"] == "smote")
    }


def spelt(settings: dict[str, Any]) -> str:
    """As a study file would have them, where `false` switches a setting off."""
    return ", ".join(f"{name} = {_value(value)}" for name, value in settings.items())


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {spelt(_in_use(value))} }}"
    return value if isinstance(value, str) else json.dumps(False if value is None else value, ensure_ascii=False)
