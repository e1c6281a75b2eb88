"""A paper's methods, written from the resolved study. The checklist and the model cards quote its parts."""

from collections.abc import Callable
from dataclasses import dataclass

from fedstudy.evaluation.scoring.bootstrap import REPLICATES
from fedstudy.problems import counted, listing
from fedstudy.report.classification.threshold_section import rule
from fedstudy.report.paper import heat_map_text as heat_maps
from fedstudy.report.paper import recipe
from fedstudy.report.sections import disclosure
from fedstudy.report.sections.fitting import privacy_section as privacy
from fedstudy.report.sections.patients.table_one_section import CohortTables
from fedstudy.report.view import Arm, View
from fedstudy.report.words import count, metric_name

_METHODS = {
    "majority": "a baseline that predicts the class shares",
    "local": "training at each site alone",
    "pooled": "training on all records in one place",
    "transfer": "transfer learning, in which each site fine-tunes the model of {source}",
    "fedavg": "federated averaging",
    "fedprox": "FedProx with mu {mu:g}",
    "scaffold": "SCAFFOLD",
    "fedopt": "federated averaging with the server optimiser {optimizer}",
    "incremental": "incremental training, in which one model visits the sites in turn",
    "ensemble": "a federated localized ensemble with {weights} weights, whose copies were fine-tuned for {epochs}",
    "exact": "exact federated fitting from sums",
}
_EXPLANATIONS = {
    "importance": "permutation importance",
    "shap": "SHAP values",
    "lime": "LIME",
}


def method(arm: Arm) -> str:
    """A noun phrase."""
    own = dict(arm.settings["method"])
    own["source"] = "the largest" if own.get("source") == "largest" else own.get("source")
    own["epochs"] = counted(own.get("epochs", 0), "epoch")
    extras = (
        [f"a share of {own['participation']:g} of the sites in each round"] if own.get("participation", 1) < 1 else []
    )
    extras += ["sites weighted equally"] * (own.get("weighting") == "equal")
    extras += [f"a server rate of {own['server_rate']:g}"] if own.get("server_rate", 1) != 1 else []
    extras += [counted(own["cycles"], "cycle")] if own.get("cycles", 1) > 1 else []
    extras += [f"{counted(own['freeze'], 'stage')} frozen"] if own.get("freeze") else []
    return _METHODS[own["type"]].format(**own) + (f", with {listing(extras)}" if extras else "")


@dataclass(frozen=True)
class Methods:
    view: View
    libraries: dict[str, str]

    def paragraphs(self) -> list[str]:
        return [
            _joined(self.sites(), self.records(), self.outcome(), self.predictors(), self.splits(), self.events()),
            _joined(
                self.arms(), self.gaps(), self.preprocessing(), self.model(), self.training(), self.imbalance(),
                self.choice(), self.selection(), self.privacy(),
            ),
            _joined(
                self.metrics(), self.threshold(), self.statistics(), self.subgroups(), self.explanations(),
                self.software(),
            ),
        ]  # fmt: skip

    def sites(self) -> str:
        view, sites = self.view, counted(len(self.view.record.sites), "site")
        if view.real:
            return f"The study ran across {sites}, and no record left its site."
        if not view.dealt:
            return f"The records of {sites} were analysed on one machine, with the sites simulated."
        simulate = view.settings["simulate"]
        how = {
            "iid": "with similar shares of each class",
            "label-skew": f"with label skew towards a Kolmogorov-Smirnov statistic of {simulate['ks']:g}",
            "dirichlet": f"with class shares from a Dirichlet distribution (alpha {simulate['alpha']:g})",
        }[simulate["split"]]
        shift = " Their intensities were shifted to mimic different scanners." * bool(simulate.get("histogram_shift"))
        sites = counted(simulate["sites"], "simulated site")
        return f"Patients of one source were dealt at random to {sites}, {how}.{shift}"

    def records(self) -> str:
        cohort = CohortTables(self.view)
        included, patients = (count(cohort.flow("included", unit=unit)) for unit in ("records", "patients"))
        reasons = [f"{reason[0].lower()}{reason[1:]}: {count(rows)}" for reason, rows in cohort.exclusions().items()]
        left_out = f" Records that were left out, by reason: {'; '.join(reasons)}." if reasons else ""
        whose = "each taken to be of a different patient" if included == patients else f"of {patients} patients"
        whose = "one for each patient" if included == patients and self.view.settings["data"]["patient"] else whose
        return f"The analysis included {included} records, {whose}.{left_out}"

    def outcome(self) -> str:
        label, classes = self.view.settings["data"]["label"], self.view.classes
        if len(classes) == 2:
            return f"The outcome was {label}: “{classes[1]}” against “{classes[0]}”."
        return f"The outcome was {label}, with the classes {listing([f'“{name}”' for name in classes], most=100)}."

    def predictors(self) -> str:
        columns = list(self.view.settings["data"]["columns"])
        if self.view.kind != "table":
            return f"The only input was each record’s {'picture' if self.view.kind == 'image' else 'scan'}."
        most = self.view.settings["data"]["max_missing"]
        dropped = "" if most is None else f" Records that lacked more than {most} of them were left out."
        return f"The models used {counted(len(columns), 'predictor')}: {listing(columns, most=40)}.{dropped}"

    def splits(self) -> str:
        view, evaluation, column = self.view, self.view.settings["evaluation"], self.view.settings["data"]["split"]
        texts = [f"The column {column} fixed the split."] if column else []
        if view.leaves_sites_out:
            texts.append("Each site was left out in turn, and tested on whole.")
        elif evaluation["test"] and not column:
            times = "once" if evaluation["repeats"] == 1 else f"afresh in each of {evaluation['repeats']:,} repeats"
            texts.append(
                f"At each training site, {evaluation['test'] * 100:g}% of patients were drawn for testing, {times}."
            )
        if apart := [site for site in view.tested if site not in view.training]:
            named = "A set of patients that was set aside first" if apart == ["holdout"] else listing(apart, most=20)
            texts.append(f"{named} served only for testing.")
        if evaluation["folds"] > 1:
            texts.append(f"Validation rotated through the other patients in {evaluation['folds']} folds.")
        elif evaluation["validation"] and not column:
            texts.append(f"{evaluation['validation'] * 100:g}% of a training site’s patients served for validation.")
        elif evaluation["validation"]:
            texts.append(f"Where it marked no validation rows, {evaluation['validation'] * 100:g}% of the rest served.")
        tests = evaluation["test"] and not column and not view.leaves_sites_out
        texts += ["Draws were stratified by class."] * bool(
            tests or evaluation["validation"] or evaluation["folds"] > 1
        )
        texts.append("All of a patient’s records stayed in one part." if view.tested else "No record was tested on.")
        texts += [f"Each split was trained with {evaluation['seeds']} seeds."] * (evaluation["seeds"] > 1)
        return _joined(*texts)

    def events(self) -> str:
        size = self.view.record.size
        floor = "about" if size.exact else "at least"
        rows = "With no site left out, the training rows" if self.view.leaves_sites_out else "The training rows"
        text = f"{rows} held {floor} {counted(size.known, 'record')} of the rarest class, “{size.rarest}”"
        if not size.parameters:
            return f"{text}."
        return (
            f"{text}: {size.per_parameter(size.known)} for each of {counted(size.parameters, 'predictor parameter')}."
        )

    def arms(self) -> str:
        ways: dict[str, list[str]] = {}
        for arm in self.view.arms.values():
            ways.setdefault(method(arm), []).append(arm.name)
        each = "; ".join(f"{way} ({listing(names, most=100)})" for way, names in ways.items())
        return f"The study had {counted(len(self.view.arms), 'arm')}: {each}."

    def gaps(self) -> str:
        text = self._by_arm(recipe.gaps)
        rounded = self._limited and any(arm.settings["preprocess"].get("impute") == "median" for arm in self._models)
        return _joined(text, "A number’s median was a round number near it, and no patient’s own value." * rounded)

    def preprocessing(self) -> str:
        categories = any(column["levels"] for column in self.view.settings["data"]["columns"].values())
        text = self._by_arm(lambda arm: recipe.preprocessing(arm, categories))
        rounded = self._limited and any(arm.settings["preprocess"].get("scale") == "minmax" for arm in self._models)
        bounds = "Without a declared range, the bounds for that were round numbers near the ends of the training rows."
        return _joined(text, bounds * rounded)

    @property
    def _models(self) -> list[Arm]:
        return [arm for arm in self.view.arms.values() if arm.kind != "majority"]

    @property
    def _limited(self) -> bool:
        return disclosure.training_limits(self.view) is not None

    def model(self) -> str:
        return self._by_arm(lambda arm: f"The model was {recipe.model(arm)}.")

    def training(self) -> str:
        return self._by_arm(recipe.training)

    def imbalance(self) -> str:
        return self._by_arm(recipe.imbalance)

    def choice(self) -> str:
        return self._by_arm(recipe.choice)

    def _by_arm(self, say: Callable[[Arm], str]) -> str:
        """Each text once, with its arms unless all have it."""
        arms, texts = self._models, dict[str, list[str]]()
        for arm in arms:
            texts.setdefault(say(arm), []).append(arm.name)
        return _joined(
            *(
                text if len(names) == len(arms) else f"For {listing(names, most=100)}, {text[0].lower()}{text[1:]}"
                for text, names in texts.items()
                if text
            )
        )

    def selection(self) -> str:
        stages = [
            f"{listing(list(dict.fromkeys(key for one in stage['over'] for key in one)), most=20)} "
            f"({len(stage['over'])} candidates, under {stage['method']})"
            for stage in self.view.stages
        ]
        by = f"These settings were chosen beforehand by validation {metric_name(self.view.metric)}"
        return f"{by}: {'; then '.join(stages)}." if stages else ""

    def privacy(self) -> str:
        on, texts = privacy.settings(self.view), []
        summing = [name for name, arm in self.view.arms.items() if arm.kind == "federated"]
        texts += [disclosure.in_training(self.view), disclosure.in_figures(self.view)]
        if "secure_sum" in on and summing and len(self.view.training) > 1:
            masked = "were masked by" if self.view.real or not self.view.record.disclosure else "were added as under"
            texts.append(f"For {listing(summing, most=100)}, sums over training rows {masked} secure aggregation.")
            if privacy.with_site_intercepts(self.view) or privacy.changing_sites(self.view):
                texts.append("Under this design, their totals can still reveal one site’s part.")
            if privacy.of_types(self.view, "incremental", "ensemble"):
                texts.append("Models that passed between sites were not masked.")
        if "dp" in on and set(privacy.covered(self.view)) & set(self.view.arms):
            texts.append(
                f"Networks were trained by DP-SGD with gradients clipped to {on['dp']['max_grad_norm']:g}, at "
                f"{privacy.of_one_model(self.view)} for each model and {privacy.unit(self.view)}."
            )
        return _joined(*texts)

    def metrics(self) -> str:
        view = self.view
        if not view.tested:
            return ""
        each = "each site" if view.showing == view.tested else "each site that was large enough to show it,"
        where = f" at {each} and" * bool(view.showing) + f" overall, as {view.overall}"
        where *= len(view.tested) > 1
        if left_out := [site for site in view.tested if not view.record.sites[site].counted]:
            where += (
                f". The test records of {listing(left_out, most=20)} were too few to be reported, and were left out"
            )
        curves = "ROC, precision-recall and calibration curves" + " and net benefit" * (len(view.classes) == 2)
        return f"The primary metric was {metric_name(view.metric)} on test records{where}. We also report {curves}."

    def threshold(self) -> str:
        return rule(self.view)

    def statistics(self) -> str:
        view, kinds = self.view, {site.test_set for site in self.view.record.sites.values()}
        ways = ["each patient’s influence, as a test record and through training"] * ("redrawn" in kinds)
        drawn = "the test patients" + ", or of the sites that show no result," * bool(view.grouped and view.showing)
        drawn = "the sites" if view.grouped and not view.showing else drawn
        ways += [f"{REPLICATES:,} bootstrap resamples of {drawn}".rstrip(",")] * ("fixed" in kinds)
        if not ways:
            return ""
        if len(ways) > 1:
            ways = [f"{ways[0]} where test sets were redrawn", f"{ways[1]} where they were fixed"]
        text = f"95% intervals{' and tests of paired differences' * bool(view.pairs)} used {listing(ways)}."
        if not view.pairs:
            return text
        return (
            f"{text} Arms were compared with {listing(view.record.references, most=20)}. P-values were adjusted by "
            "Holm’s method, over the overall comparisons and separately over those at the sites. Two arms were "
            f"equivalent if the interval of their difference lay within ±{view.margin:g}, and otherwise different if "
            f"the adjusted p was below 0.05."
        )

    def subgroups(self) -> str:
        columns = [one["column"] for one in self.view.settings["evaluation"].get("subgroups", [])]
        return f"Results were described by {listing(columns, most=20)}, without tests." * bool(
            columns and self.view.tested
        )

    def explanations(self) -> str:
        asked = self.view.settings["explain"]["methods"]
        others = [_EXPLANATIONS[name] for name in asked if name in _EXPLANATIONS]
        return _joined(f"Models were explained by {listing(others)}." * bool(others), heat_maps.described(self.view))

    def software(self) -> str:
        others = [f"{name} {version}" for name, version in self.libraries.items() if name != "fedstudy"]
        seed = f"seed {self.view.settings['seed']}"
        return f"The analysis used fedstudy {self.libraries['fedstudy']} ({seed}), with {listing(others, most=20)}."


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
