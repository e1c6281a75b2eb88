"""Turns the settings that a results folder stores back into a typed variant. It needs no data or weights file."""

from dataclasses import replace

from pydantic import ValidationError

from fedstudy import plugins
from fedstudy.data.source import Source
from fedstudy.effect.effect_keys import EffectKeys
from fedstudy.effect.weighting import effect_arm
from fedstudy.evaluation.evaluation_settings import Evaluation, Explain
from fedstudy.formats import Fields
from fedstudy.methods.method import Arm
from fedstudy.problems import Problem, StudyError
from fedstudy.study.catalogue import method_kind, model_kind, with_plugin_metrics
from fedstudy.study.differences import UNRECORDED
from fedstudy.study.loading.stages import candidate_label
from fedstudy.study.privacy_settings import Privacy
from fedstudy.study.study import Origin, Selection, Stage, Step, Variant


def stored_variant(name: str, settings: Fields) -> Variant:
    """Reverses `Variant.resolved`, for settings in the newest format. The variant describes a run and cannot be run.

    Its sources are empty, and an ensemble of release 0.1.0 has no `base`. Raises StudyError if a plug-in that it
    needs is missing, or if the settings are not valid.
    """
    try:
        return _variant(name, settings)
    except (ValidationError, KeyError, TypeError) as error:
        remedy = "Restore the file, or install the versions of fedstudy and of the plug-ins that it names."
        raise StudyError(Problem("run.json", f"The settings of variant {name} cannot be read.", remedy)) from error


def _variant(name: str, settings: Fields) -> Variant:
    used = plugins.from_record(settings.get("plugins", {}))
    plugins.require(used)
    sources = {"source": Source(), "sites": dict.fromkeys(settings["sites"], Source())}
    origin = Origin.model_validate({key: settings[key] for key in ("seed", "data", "simulate")} | sources)
    evaluation, privacy = Evaluation.model_validate(settings["evaluation"]), Privacy.model_validate(settings["privacy"])
    metrics = [one.name for one in used if one.kind == "metric"]
    schema = with_plugin_metrics(origin.data.with_horizons(evaluation.horizons), metrics)

    def arms(stored: Fields) -> dict[str, Arm]:
        return {name: _arm(name, own, evaluation, privacy) for name, own in stored.items()}

    variant = Variant(
        name,
        origin.model_copy(update={"data": schema}),
        evaluation,
        arms(settings["methods"]),
        Explain.model_validate(settings["explain"]),
        privacy,
        plugins=used,
        effect=effect_arm(EffectKeys.model_validate(settings["effect"])) if "effect" in settings else None,
    )
    stages, examples = [], []
    for stage in settings["select"]:
        candidates = {candidate_label(changes): changes for changes in stage["over"]}
        stages.append(Stage("select", stage["method"], candidates, stage["set"]))
        for own in stage["candidates"].values() if stage["candidates"] != UNRECORDED else ():
            examples += [replace(variant, arms=arms(own[use])) for use in ("tried", "chosen")]
    return replace(variant, selection=Selection(stages, _cannot_run, examples) if stages else None)


def _arm(name: str, stored: Fields, evaluation: Evaluation, privacy: Privacy) -> Arm:
    method = method_kind(stored["method"]["type"]).model_validate(stored["method"])
    model = model_kind(stored["model"]["type"]).model_validate(stored["model"])
    base = stored["base"] not in (None, UNRECORDED) and stored | {"method": stored["base"], "base": None}
    return Arm.model_validate(
        {
            "name": name,
            "method": method,
            "model": model,
            "training": stored["training"],
            "preprocess": stored["preprocess"],
            "columns": stored["columns"],
            "threshold": evaluation.threshold,
            "dp": None if method.fixed_model or method.is_given else privacy.dp,
            "base": _arm(f"base of {name}", base, evaluation, privacy) if base else None,
        }
    )


def _cannot_run(step: Step) -> Variant:
    raise StudyError(Problem("select", "A stored study cannot be run.", "Run its study file."))
