"""Turns a line that an earlier release wrote in the audit log into today's. The line itself never changes."""

from fedstudy.formats import Fields, Upgrade
from fedstudy.version import FIRST

UNNAMED = "someone whose name was not recorded"
# What each task's reply held in 0.1.0, whatever the task of that name sends today.
_LEFT_IN_1 = {
    "Describe": "the patient flow, Table 1, counts of gaps and duplicates, and the sizes of the splits",
    "Summarise": "exact counts and sums of each column, and a search for medians or extremes that shows single values",
    "CountClasses": "exact counts of training rows in each class",
    "DescribeSifting": "counts of the rows that balancing or outlier removal left",
    "TrainRound": "an update to the shared model",
    "ScaffoldRound": "an update to the shared model, and to its correction",
    "ReviewRound": "a round's training loss and validation metrics",
    "TrainAlone": "the training loss and validation metrics of this site's own model",
    "SumAlone": "remarks on the fit of this site's own model",
    "SumRows": "exact sums over the training rows, from which a rare patient's values can be worked out",
    "KeepBins": "word that the shared bins were stored",
    "SumGradients": "histograms for trees, in which a cell can hold one patient",
    "ReleasePredictor": "a model as this site's training left it, with the counts and medians of its preprocessing",
    "RateCopy": "how well a model does on this site's validation rows",
    "ChooseThreshold": "the threshold of this site's own model",
    "Score": "a model's metrics and curves on this site's patients",
    "ScoreSubgroups": "a model's metrics within subgroups",
    "CountScores": "counts of patients by score and outcome",
    "WeighColumns": "how much each column matters to a model",
    "CountSplits": "how often a model's trees split on each column",
    "DrawSamples": "word that pictures were drawn, which stay here",
    "DrawExamples": "word that pictures were drawn, which stay here",
}
_SEEN_IN_1 = {
    "summary": "the hub, and readers of the results",
    "sum": "the hub, which saw this site's own part",
    "model": "the hub, the other sites, and holders of the results",
}
_MASKED_IN_1 = "the hub, in a total over 3 sites or more"


def _1_to_2(entry: Fields) -> Fields:
    entry = entry | {"version": FIRST}
    if entry["event"] in ("approved", "withdrawn"):
        entry["by"] = UNNAMED
    if release := entry.get("release"):
        entry["leaves"] = _LEFT_IN_1[entry["task"]]
        entry["seen"] = _MASKED_IN_1 if entry.get("masked") else _SEEN_IN_1[release]
    return entry


UPGRADES: list[Upgrade] = [_1_to_2]
