"""The report's sections, in the order of the page. Each appears only where it applies."""

from fedstudy.report.effect.effect_section import EffectsByVariant, TreatmentEffect
from fedstudy.report.exhibits.paper_section import Paper
from fedstudy.report.paper.card import Card
from fedstudy.report.paper.closing_sections import About, ChecklistAnswers, Files
from fedstudy.report.paper.methods_text import Methods
from fedstudy.report.regression.coefficient_section import Coefficients
from fedstudy.report.regression.equation_section import FullEquation
from fedstudy.report.regression.imputation_section import ImputedTerms
from fedstudy.report.regression.intercepts_section import InterceptSpread
from fedstudy.report.regression.meta_section import MetaAnalyses
from fedstudy.report.regression.terms_section import JointTests, SplineCurves
from fedstudy.report.regression.update_section import Updates
from fedstudy.report.section import Section, StudySection
from fedstudy.report.sections.findings.answer_section import Answers
from fedstudy.report.sections.findings.classic_section import ClassicTests
from fedstudy.report.sections.findings.differences_section import Differences
from fedstudy.report.sections.findings.optimism_section import Optimism
from fedstudy.report.sections.findings.overview_section import Overview
from fedstudy.report.sections.findings.results_section import SiteResults
from fedstudy.report.sections.findings.spread_section import SiteSpread
from fedstudy.report.sections.findings.subgroup_section import Subgroups
from fedstudy.report.sections.fitting.biomarker_section import Biomarkers
from fedstudy.report.sections.fitting.choice_sections import Candidates, EnsembleWeights
from fedstudy.report.sections.fitting.design_section import StudyDesign
from fedstudy.report.sections.fitting.history_section import TrainingCurves
from fedstudy.report.sections.fitting.privacy_section import Protections
from fedstudy.report.sections.fitting.training_rows_section import TrainingRows
from fedstudy.report.sections.patients.cohort_sections import EventCounts, PatientFlow, TableOne
from fedstudy.report.sections.patients.curation_section import CurationCounts
from fedstudy.report.sections.patients.signal_section import SiteSignal
from fedstudy.report.sections.predictions.curve_sections import Calibration, DecisionCurves, PrecisionRecall, RocCurves
from fedstudy.report.sections.predictions.image_sections import HeatMaps, HitsAndMisses, Images, TellingImages
from fedstudy.report.sections.predictions.prediction_sections import Confusion, Thresholds
from fedstudy.report.survival.follow_up_section import FollowUp
from fedstudy.report.survival.hazards_section import ProportionalHazards

OPENING: list[type[StudySection]] = [Overview, EffectsByVariant]
# Each variant has these. Those with a heading are folded in its supplement.
CHAPTER: list[type[Section]] = [
    Answers,
    TreatmentEffect,
    Paper,
    FullEquation,
    Methods,
    Differences,
    PatientFlow,
    TableOne,
    EventCounts,
    FollowUp,
    Images,
    SiteSignal,
    CurationCounts,
    Candidates,
    TrainingRows,
    SiteResults,
    Optimism,
    Subgroups,
    SiteSpread,
    RocCurves,
    PrecisionRecall,
    Calibration,
    DecisionCurves,
    Thresholds,
    Confusion,
    TellingImages,
    HeatMaps,
    HitsAndMisses,
    EnsembleWeights,
    Biomarkers,
    Updates,
    Coefficients,
    JointTests,
    SplineCurves,
    ImputedTerms,
    InterceptSpread,
    MetaAnalyses,
    ProportionalHazards,
    TrainingCurves,
    Protections,
    ClassicTests,
    StudyDesign,
    Card,
]
CLOSING: list[type[StudySection]] = [ChecklistAnswers, About, Files]
