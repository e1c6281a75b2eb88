"""Estimates a variant's [effect], unless its checkpoint already holds the result."""

from fedstudy.data.cohort.splits import FINAL_FIT
from fedstudy.effect.effect_result import EffectResult
from fedstudy.effect.weighting import Weighting
from fedstudy.federation.store import Checkpoints
from fedstudy.methods.method import Run
from fedstudy.problems import listing
from fedstudy.results.run_record import Notice
from fedstudy.results.site_summary import SiteSummary
from fedstudy.runner.fitting import Fitting


def estimate_effect(fitting: Fitting) -> EffectResult | None:
    summary, variant = fitting.summary, fitting.summary.variant
    if not (arm := variant.effect):
        return None
    assert isinstance(arm.method, Weighting)
    checkpoints = Checkpoints(fitting.checkpoints / arm.name)
    result = checkpoints.find("result", EffectResult)
    if result is None:
        fitting.progress(arm.name, 0)
        seed, sites = variant.origin.seed, fitting.federation
        result = arm.method.estimate(
            Run(arm, variant.schema, seed, [FINAL_FIT], sites, summary.strata, None, checkpoints)
        )
        checkpoints.save("result", result)
    fitting.progress(arm.name, 1)
    return result


def effect_notices(summary: SiteSummary, result: EffectResult | None) -> list[Notice]:
    if not result:
        return []
    tested = listing([site for site in summary.tested if site not in summary.training])
    remarks = [f"Sites that are only tested on add to no sum, so these are left out: {tested}."] * bool(tested)
    if summary.gappy and any(arm.preprocess.imputes_by_models for arm in summary.variant.arms.values()):
        remarks.append("Multiple imputation is for the arms alone. The effect fills a gap once, and marks it as one.")
    cautions = [Notice(topic="effect caution", text=text) for text in result.cautions]
    return cautions + [Notice(topic="effect", text=text) for text in remarks + result.remarks]
