"""A paper's methods, written from the settings that were run. The checklist and the model cards quote its parts."""

from collections.abc import Callable

from fedstudy.data.cohort.simulate import HOLDOUT
from fedstudy.evaluation.scoring.bootstrap import REPLICATES
from fedstudy.methods.method import Arm
from fedstudy.problems import counted, listing
from fedstudy.report.paper.device_text import describe_devices
from fedstudy.report.section import Section
from fedstudy.report.sections.fitting.privacy_section import Protections
from fedstudy.report.sections.patients.cohort_sections import EventCounts, PatientFlow
from fedstudy.report.words import count, grouped, joined
from fedstudy.results.tables.metric_tables import LIMITED

_PARAGRAPHS = (
    "sites records outcome predictors splits events",
    "arms gaps preprocessing model training imbalance choice selection privacy",
    "analyses",
    "metrics threshold statistics subgroups explanations software",
)
_WITHOUT_ARMS = "sites records", "analyses privacy", "software"
_EXPLANATIONS = {"importance": "permutation importance", "shap": "SHAP values", "lime": "LIME"}
# What a heat map is called on a network's last feature map, and on an earlier one.
_HEAT_MAPS = {"gradcam": ("Grad-CAM", "XGrad-CAM"), "hirescam": ("HiResCAM", "HiResCAM")}


class Methods(Section):
    """Each topic has a method, which returns whole sentences, or "" where the study gives it nothing to say."""

    id, heading = "methods", "Methods, for a paper"
    needs_arms = False

    def paragraphs(self) -> list[str]:
        return [text for topics in (_PARAGRAPHS if self.view.arms else _WITHOUT_ARMS) if (text := self.say(topics))]

    def say(self, topics: str) -> str:
        """Returns the sentences on some topics, given as words with spaces between."""
        return joined(*(text for topic in topics.split() for text in self.on(topic)))

    def on(self, topic: str) -> list[str]:
        """Returns the report's own text on a topic, and then what its sections state of these arms."""
        stated = [one for one in self.view.statements if one.topic == topic]
        apt = (one.text for one in stated if not one.arms or set(one.arms) & set(self.view.arms))
        return [getattr(self, topic)(), *dict.fromkeys(apt)]

    def analyses(self) -> str:
        """Only sections speak on this topic."""
        return ""

    def sites(self) -> str:
        view, sites = self.view, counted(len(self.view.record.sites), "site")
        if view.real:
            return f"The study ran across {sites}, and no record left its site."
        if (simulate := view.simulate) is None or simulate.by:
            return f"The records of {sites} were analysed on one machine, with the sites simulated."
        strata = self.outcome_text.strata
        how = {
            "iid": strata and f", stratified by {strata}",
            "label-skew": f", with label skew towards a Kolmogorov-Smirnov statistic of {simulate.ks:g}",
            "dirichlet": f", with the label’s shares from a Dirichlet distribution (alpha {simulate.alpha:g})",
        }[simulate.split]
        shift = " Their intensities were shifted to mimic different scanners." * bool(simulate.histogram_shift)
        sites = counted(simulate.sites or 0, "simulated site")
        return f"Patients of one source were dealt at random to {sites}{how}.{shift}"

    def records(self) -> str:
        view, excluded = self.view, PatientFlow(self.view).exclusions()
        included, patients = count(view.flow("included")), count(view.flow("included", unit="patients"))
        reasons = [f"{reason[0].lower()}{reason[1:]}: {count(rows)}" for reason, rows in excluded.items()]
        left_out = f" Records that were left out, by reason: {'; '.join(reasons)}." if reasons else ""
        single = "one for each patient" if view.schema.has_ids else "each taken to be of a different patient"
        whose = f"of {patients} patients" if view.has_repeats else single
        criteria = "; ".join(view.schema.criteria_words.values())
        texts = list(view.schema.omop.sentences()) if view.schema.omop else []
        texts += [f"The inclusion criteria, in the order in which they were applied, were: {criteria}."] * bool(
            criteria
        )
        texts += filter(None, [view.schema.describe_records()])
        return " ".join([*texts, f"The analysis included {included} records, {whose}.{left_out}"])

    def outcome(self) -> str:
        return self.outcome_text.outcome()

    def predictors(self) -> str:
        view, schema = self.view, self.view.schema
        used = {
            name
            for arm in view.arms.values()
            for name in arm.own_schema(schema).columns
            if arm.preprocess.shows_columns
        }
        if schema.modality.image and not used:
            return f"The only input was each record’s {schema.held}."
        columns, most = [schema.title(name) for name in schema.columns if name in used], schema.max_missing
        dropped = "" if most is None else f" Records that lacked more than {most} of them were left out."
        if not schema.modality.image:
            return f"The models used {counted(len(columns), 'predictor')}: {listing(columns, most=40)}.{dropped}"

        def shown(arm: Arm) -> str:
            image = [f"each record’s {schema.held}"] * arm.preprocess.shows_image
            return f"The model was shown {listing(image + ['the clinical predictors'] * arm.preprocess.shows_columns)}."

        return f"The clinical predictors were {listing(columns, most=40)}.{dropped} {self._by_arm(shown)}"

    def splits(self) -> str:
        view, evaluation, column = self.view, self.view.evaluation, self.view.schema.split
        if not view.training:
            return "No model was trained, and every record served for testing."
        texts = [f"The column {column} fixed the split."] if column else []
        if view.leaves_sites_out:
            texts.append("Each site was left out in turn, and tested on whole.")
        elif evaluation.test and not column:
            times = "once" if evaluation.repeats == 1 else f"afresh in each of {evaluation.repeats:,} repeats"
            share = f"{evaluation.test * 100:g}%"
            texts.append(f"At each training site, {share} of patients were drawn for testing, {times}.")
        if apart := view.only_tested:
            named = "A set of patients that was set aside first" if apart == [HOLDOUT] else listing(apart, most=20)
            texts.append(f"{named} served only for testing.")
        if evaluation.folds > 1:
            texts.append(f"Validation rotated through the other patients in {evaluation.folds} folds.")
        elif evaluation.validation and not column:
            texts.append(f"{evaluation.validation * 100:g}% of a training site’s patients served for validation.")
        elif evaluation.validation:
            texts.append(f"Where it marked no validation rows, {evaluation.validation * 100:g}% of the rest served.")
        tests = evaluation.test and not column and not view.leaves_sites_out
        if (strata := self.outcome_text.strata) and (tests or evaluation.validation or evaluation.folds > 1):
            texts.append(f"Draws were stratified by {strata}.")
        texts.append("All of a patient’s records stayed in one part." if view.tested else "No record was tested on.")
        texts += [f"Each split was trained with {evaluation.seeds} seeds."] * (evaluation.seeds > 1)
        return joined(*texts)

    def events(self) -> str:
        size = self.view.record.size
        if not self.view.training:
            return ""
        if not (size.exact or size.known):
            return joined(f"The number of {self.outcome_text.events} is hidden.", EventCounts(self.view).required())
        floor = "about" if size.exact else "at least"
        rows = "With no site left out, the training rows" if self.view.leaves_sites_out else "The training rows"
        text = f"{rows} held {floor} {self.outcome_text.counted_events(size.known)}"
        if not size.parameters or not self.view.arms_where(lambda arm: arm.preprocess.shows_columns):
            return f"{text}."
        parameters = counted(size.parameters, "predictor parameter")
        return joined(
            f"{text}: {size.per_parameter(size.known)} for each of {parameters}.", EventCounts(self.view).required()
        )

    def arms(self) -> str:
        ways = grouped((arm.describe_method(), name) for name, arm in self.view.arms.items())
        each = "; ".join(f"{way} ({listing(names, most=100)})" for way, names in ways.items())
        return f"The study had {counted(len(self.view.arms), 'arm')}: {each}."

    def gaps(self) -> str:
        return joined(self._by_arm(lambda arm: arm.preprocess.describe_gaps()), self._rounding()[0])

    def preprocessing(self) -> str:
        return joined(self._by_arm(lambda arm: arm.preprocess.describe(self.view.schema)), self._rounding()[1])

    def _rounding(self) -> tuple[str, str]:
        """Says what the rules on small numbers rounded, in filling gaps and in scaling."""
        arms = self.view.modelled if Protections(self.view).training_limits else []
        gaps, scaling = zip(("", ""), *(arm.preprocess.describe_rounding() for arm in arms), strict=True)
        return joined(*dict.fromkeys(gaps)), joined(*dict.fromkeys(scaling))

    def model(self) -> str:
        return joined(self._by_arm(lambda arm: f"The model was {arm.describe_model()}."), self._by_arm(self._pooling))

    def _pooling(self, arm: Arm) -> str:
        return arm.model.describe_pooling(arm.training) * arm.own_schema(self.view.schema).has_bags

    def training(self) -> str:
        return self._by_arm(lambda arm: arm.training.describe(self.view.outcome) * arm.model.trains_in_rounds)

    def imbalance(self) -> str:
        return self._by_arm(self.outcome_text.imbalance)

    def choice(self) -> str:
        metrics = self.view.outcome.metrics
        return self._by_arm(
            lambda arm: arm.training.describe_choice(metrics, arm.method.averages_rounds) * arm.model.trains_in_rounds
        )

    def _by_arm(self, say: Callable[[Arm], str]) -> str:
        """Gives each different text once, naming its arms unless it is true of them all."""
        texts = grouped((say(arm), arm.name) for arm in self.view.modelled)
        if len(texts) == 1:
            return joined(*texts)
        each = (f"For {listing(arms, most=100)}, {text[0].lower()}{text[1:]}" for text, arms in texts.items() if text)
        return joined(*each)

    def selection(self) -> str:
        stages = [
            f"{listing(list(dict.fromkeys(key for one in stage.candidates.values() for key in one)), most=20)} "
            f"({len(stage.candidates)} candidates, under {stage.method})"
            for stage in self.view.stages
        ]
        anew = "for each left-out site, without it," if self.view.leaves_sites_out else "within each repeat"
        when = anew if self.view.tables.selection["share"].notna().any() else "beforehand"
        by = f"These settings were chosen {when} by validation {self.view.title()}"
        return f"{by}: {'; then '.join(stages)}." if stages else ""

    def privacy(self) -> str:
        view, asked, given = self.view, self.view.variant.privacy, Protections(self.view)
        texts = [given.in_training(), given.in_figures()]
        summing = [name for name in view.arms if view.role(name) == "federated"]
        summing += ["the treatment’s effect"] * bool(view.variant.effect)
        if asked.secure_sum and summing and len(view.training) > 1:
            masked = "were masked by" if view.real or not view.record.disclosure else "were added as under"
            texts.append(f"For {listing(summing, most=100)}, sums over training rows {masked} secure aggregation.")
            if given.summing_by_site or given.changing_sites:
                texts.append("Under this design, their totals can still reveal one site’s part.")
            if set(given.passing_models) & set(summing):
                texts.append("Models that passed between sites were not masked.")
        if asked.dp and set(given.covered) & set(view.arms):
            texts.append(
                f"Networks were trained by DP-SGD with gradients clipped to {asked.dp.max_grad_norm:g}, at "
                f"{given.of_one_model()} for each model and {given.unit}."
            )
        return joined(*texts)

    def metrics(self) -> str:
        view = self.view
        if not view.tested:
            return ""
        each = "each site" if view.showing == view.tested else "each site that was large enough to show it,"
        where = f" at {each} and" * bool(view.showing) + f" overall, as {view.overall}"
        where *= len(view.tested) > 1
        if left_out := listing([site for site in view.tested if not view.record.sites[site].counted], most=20):
            where += f". The test records of {left_out} were too few to be reported, and were left out"
        primary, curves = f"The primary metric was {view.title()} on test records{where}.", self.outcome_text.curves
        limited = view.tables.metrics["note"].str.contains(LIMITED, regex=False).any()
        extremes = "A site pulled in an extreme outcome before scoring it, since its results would have shown it."
        smooth = (
            "Smooth calibration curves were restricted cubic splines of the linear predictor, with pointwise bands."
        )
        more = curves and f"We also report {curves}.", smooth * bool(len(view.tables.calibration))
        return joined(primary, self.outcome_text.measures(), extremes * bool(limited), *more)

    def threshold(self) -> str:
        return self.outcome_text.rule()

    def statistics(self) -> str:
        view, kinds = self.view, self.view.test_sets
        ways = ["each patient’s influence, as a test record and through training"] * ("redrawn" in kinds)
        drawn = "the test patients" + ", or of the sites that show no result," * bool(view.grouped and view.showing)
        drawn = "the sites" if view.grouped and not view.showing else drawn
        resamples = f"{REPLICATES:,} bootstrap resamples of {drawn}".rstrip(",")
        ways += [resamples if view.outcome.bootstraps else "each test patient’s influence"] * ("fixed" in kinds)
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
            f"equivalent if the interval of their difference lay within {view.margin}, and otherwise "
            "different if the adjusted p was below 0.05."
        )

    def subgroups(self) -> str:
        columns = listing([one.column for one in self.view.evaluation.subgroups], most=20)
        apart = ", with 95% intervals for each level’s difference from the first" * bool(
            len(self.view.tables.subgroup_differences)
        )
        return f"Results were described by {columns}{apart}." if columns and self.view.tested else ""

    def explanations(self) -> str:
        named = [_EXPLANATIONS[name] for name in self.view.variant.explain.methods if name in _EXPLANATIONS]
        heat_maps, slopes = self._heat_maps(), ""
        if heat_maps and self._embeds:
            slopes = "Behind a frozen network, the model’s slope over two SDs of each feature served as its gradient."
        sizes = (
            "Where a transformer’s attention pooled the patches, they shared the image’s whole effect by the size of "
            "their evidence. Such a map shows where the model looked, and not which way a patch speaks."
        )
        unsigned = sizes * bool(heat_maps and not self._signed)
        return joined(f"Models were explained by {listing(named)}." * bool(named), heat_maps, slopes, unsigned)

    @property
    def _embeds(self) -> bool:
        return any(arm.preprocess.embedding for arm in self.view.arms.values())

    @property
    def _signed(self) -> bool:
        """Whether every heat map is known to be signed. Only the galleries say, and real sites keep theirs."""
        album = self.view.album
        return not self._embeds or (album.signed and "explanations" in album.topics)

    def _heat_maps(self) -> str:
        """Which feature map was used depends on the network and the size of its input, so the galleries are asked."""
        asked = [names for key, names in _HEAT_MAPS.items() if key in self.view.variant.explain.methods]
        if not asked:
            return ""
        last = f"{listing([name for name, _ in asked])} on the network’s last feature map"
        earlier = (
            f"{listing([name for _, name in asked])} on the network’s deepest feature map with seven cells across, or "
            "else its finest, averaged over slightly shifted copies of the image"
        )
        maps = "Signed heat maps" if self._signed else "Heat maps"
        if len(drawn := self.view.album.last_maps - {None}) == 1:
            return f"{maps} were drawn by {last if True in drawn else earlier}."
        # Arms differ, or the galleries stayed at the hospitals.
        return f"{maps} were drawn by {last} or, where that had under seven cells across, by {earlier}."

    def software(self) -> str:
        run, variant = self.view.run, self.view.variant
        others = listing([f"{name} {version}" for name, version in run.libraries.items() if name != "fedstudy"], 20)
        added = f" It also used {listing(variant.plugins, most=100)}." * bool(variant.plugins)
        text = f"The analysis used fedstudy {run.version} (seed {variant.origin.seed}), with {others}.{added}"
        return joined(text, describe_devices(run.devices.get(variant.name, {}), self.view.arms))
