"""A site does what it has approved, within its policy, and nothing else."""

import json
from datetime import date, timedelta

import numpy as np
import pytest
from hospitals import Hospitals
from studies import COLUMNS, patients, rows

from fedstudy.data.cohort.splits import FINAL_FIT, Trial
from fedstudy.data.records import Part
from fedstudy.evaluation.scoring.score_histograms import CountScores
from fedstudy.explain.importance import WeighColumns
from fedstudy.federation.failure import Failure, SiteError
from fedstudy.federation.wire import decode
from fedstudy.hospital import ledger
from fedstudy.hospital.consent.approval import withdraw
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.log import audit
from fedstudy.methods.alone import TrainAlone
from fedstudy.methods.method import first_weights
from fedstudy.methods.network.fedavg import TrainRound
from fedstudy.methods.own_model import Borrowed, ReleasePredictor, own_name
from fedstudy.methods.passes import SumRows
from fedstudy.models.predictor import Predictor
from fedstudy.preprocess.fit_pipeline import Summarise, fit_across
from fedstudy.problems import RunError, StudyError

RANGES = {
    "columns": COLUMNS | {"age": {"type": "number", "range": [20, 100]}, "dose": {"type": "number", "range": [0, 40]}}
}
PRIVATE = {"data": RANGES, "privacy": {"dp": {"epsilon": 2.0}}, "evaluation": {"repeats": 2}}
UNMASKED = {"policy": "require_secure_sum = false", "privacy": {"secure_sum": False}}


def refusals(action):
    with pytest.raises(StudyError) as caught:
        action()
    return {problem.where: problem.cause for problem in caught.value.problems}


def test_each_site_says_why_it_has_no_approval(tmp_path):
    sites = Hospitals(tmp_path, patients(dict.fromkeys(["a", "b", "c", "d", "e"], 60)))
    sites.approve("training.rounds=4", sites=["b"]).approve(sites=["c"], expires=date.today() - timedelta(days=1))
    sites.approve(sites=["d", "e"], expires=date.today() + timedelta(days=1))
    withdraw(sites.kits["d"], str(sites.study), [])
    assert refusals(sites.run) == {
        "sites.a": "Site a refused: it has not approved this study.",
        "sites.b": "Site b refused: the study has changed since the site approved it.",
        "sites.c": "Site c refused: its approval of this study has expired.",
        "sites.d": "Site d refused: it has withdrawn its approval of this study.",
    }
    assert not (tmp_path / "deployed").exists()
    assert [entry.note for entry in audit.entries(sites.kits["c"]) if entry.event == "refused"] == ["expired"]


def test_consent_is_to_the_study_and_not_to_its_sources_or_prose(tmp_path):
    sites = Hospitals(tmp_path, methods={"majority": {}}).approve()
    assert sites.plan('sites.north.path="elsewhere.csv"', 'source.salt="x"', 'about.data="New words"').summaries
    for change in (
        "seed=1",
        "data.columns.age.range=[0, 99]",
        "evaluation.repeats=4",
        "privacy.secure_sum=false",
        "about.aim=x",
    ):
        assert "has changed" in refusals(lambda change=change: sites.plan(change))["sites.north"]


def test_withdrawing_stops_a_run_and_approving_again_resumes_it(tmp_path):
    sites = Hospitals(tmp_path, methods={"fedavg": {}}).approve()
    unbroken = sites.run(out="unbroken")
    sites.listen = lambda site, request, reply: (
        b'"round": 2' in request and withdraw(sites.kits["north"], "A generated study", [])
    )
    with pytest.raises(RunError, match="round 2: Site north refused: it has withdrawn"):
        sites.run()
    sites.listen = lambda site, request, reply: None
    assert sites.approve(sites=["north"]).run().metrics.equals(unbroken.metrics)


def test_training_stops_partway_when_cancelled_or_withdrawn(tmp_path):
    sites, sent = Hospitals(tmp_path, methods={"local": {}}, training={"local_epochs": 50}).approve(), []
    federation, summary = sites.federation()
    sites.exchange = lambda requests: sent.extend(requests.values()) or iter([])
    federation.ask(
        {
            "north": TrainAlone(
                arm="local",
                trials=summary.variant.evaluation.trials(),
                round=1,
                epochs=50,
                borrowed=None,
                screened=False,
            )
        }
    )
    for code in ("cancelled", "withdrawn"):
        looks = []

        def cancelled(looks=looks, code=code):
            looks.append(1)
            if len(looks) == 20 and code == "withdrawn":
                withdraw(sites.kits["north"], "A generated study", [])
            return len(looks) == 20 and code == "cancelled"

        assert decode(sites.handlers["north"].handle(sent[0], cancelled), [Failure]).code == code
        assert len(looks) == 20


@pytest.fixture(scope="module")
def approved(tmp_path_factory):
    methods = {"local": {}, "pooled": {}, "fedavg": {}, "transfer": {"source": "south"}}
    # Unmasked, so that one site can be sent a task by itself.
    sites = Hospitals(tmp_path_factory.mktemp("approved"), methods=methods, **UNMASKED).approve()
    federation, summary = sites.federation()
    arm, schema, trials = summary.variant.arms["fedavg"], summary.variant.schema, [Trial(0, 0, 0)]
    fitted = fit_across(arm.pipeline(schema), federation, summary.training, "fedavg", trials)
    shared = Predictor(preprocessing=fitted, weights=first_weights(arm, schema, 0, trials))
    return (
        sites,
        federation,
        TrainRound(arm="fedavg", trials=trials, round=1, shared=shared, chosen=np.ones(1, bool)),
        summary,
    )


def answer(federation, task):
    """The code of north's refusal, if any."""
    try:
        dict(federation.replies({"north": task}, task.reply_kind()))
    except SiteError as error:
        return error.code
    return "answered"


def test_a_task_outside_the_approved_study_is_refused(approved):
    sites, federation, good, summary = approved
    arm, trials, shared = summary.variant.arms["fedavg"], good.trials, good.shared
    wider = arm.model_copy(update={"model": arm.model.model_copy(update={"hidden": [64]})})
    other = Predictor(
        preprocessing=shared.preprocessing, weights=first_weights(wider, summary.variant.schema, 0, trials)
    )
    alone = TrainAlone(arm="local", trials=trials, round=1, epochs=6, borrowed=None, screened=False)
    assert [answer(federation, task) for task in (good, alone)] == ["answered", "answered"]
    outside = [
        *(
            good.model_copy(update=change)
            for change in ({"round": 4}, {"round": 0}, {"arm": "other"}, {"arm": "local"})
        ),
        *(good.model_copy(update={"trials": [one]}) for one in (Trial(3, 0, 0), Trial(0, 0, 0, 1), FINAL_FIT)),
        good.model_copy(update={"trials": trials * 2}),
        good.model_copy(update={"shared": other}),
        *(alone.model_copy(update=change) for change in ({"round": 4}, {"epochs": 7}, {"arm": "pooled"})),
        alone.model_copy(update={"borrowed": Borrowed(predictor=shared)}),
        alone.model_copy(update={"arm": "transfer", "borrowed": Borrowed(predictor=shared, first_epoch=6)}),
        Summarise(arm="local", trials=trials, step=0, fitted={}),
        SumRows(arm="fedavg", trials=trials, predictor=shared),
        CountScores(arm="fedavg", trials=trials, predictors=[shared], part=Part.TEST, bins=10**6),
        WeighColumns(arm="fedavg", trials=trials, predictors=[shared], part=Part.TEST, kinds=["shap"], metric="auroc"),
    ]
    assert [answer(federation, task) for task in outside] == ["outside-study"] * len(outside)
    assert "it brings another model" in (sites.kits["north"] / "errors.log").read_text()
    assert answer(sites.federation(run="")[0], good) == "outside-study"


def test_a_round_may_be_repeated_but_not_from_other_weights_even_after_a_restart(approved):
    sites, federation, good, _ = approved
    moved = good.shared.model_copy(update={"weights": {name: part + 1 for name, part in good.shared.weights.items()}})
    assert [answer(federation, good) for _ in range(2)] == ["answered"] * 2
    sites.restart("north")
    assert answer(federation, good.model_copy(update={"shared": moved})) == "extra-round"


def test_a_local_model_never_leaves_under_another_arms_name(approved):
    _, federation, good, summary = approved
    for number in (1, 2, 3):
        task = TrainAlone(arm="local", trials=good.trials, round=number, epochs=6, borrowed=None, screened=False)
        federation.ask({"north": task, "south": task})
    name = own_name(summary.variant.arms["local"], good.trials, None, screened=False)
    assert [
        answer(federation, ReleasePredictor(arm=arm, name=name, trials=good.trials)) for arm in ("local", "transfer")
    ] == ["outside-study"] * 2
    assert federation.ask({"south": ReleasePredictor(arm="transfer", name=name, trials=good.trials)})["south"].weights


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("allow_models = false", "allow_models is false, and a model would leave under transfer."),
        ("require_secure_sum = true", "require_secure_sum is set, and privacy.secure_sum is false."),
        ("max_trials = 2", "The study has 3 trials, and max_trials is 2."),
        ("max_epsilon = 100", "max_epsilon requires differential privacy, and privacy.dp is not set."),
    ],
)
def test_a_breach_of_policy_is_named_at_approval_and_before_round_one(tmp_path, rule, cause):
    sites = Hospitals(tmp_path, methods={"transfer": {}, "fedavg": {}}, **UNMASKED).approve()
    key = rule.split()[0]
    (sites.kits["north"] / "policy.toml").write_text(rule if "secure" in rule else f"{rule}\n{UNMASKED['policy']}")
    assert refusals(lambda: sites.review("north")) == {f"{sites.kits['north'] / 'policy.toml'}, {key}": cause}
    ((where, told),) = refusals(sites.run).items()
    assert where == "sites.north" and key in told
    assert {entry.task for kit in sites.kits.values() for entry in audit.entries(kit) if entry.release} <= {"Begin"}


def test_a_mistake_in_the_policy_stops_the_site_rather_than_lifting_a_limit(tmp_path):
    sites = Hospitals(tmp_path, methods={"majority": {}}).approve()
    (sites.kits["west"] / "policy.toml").write_text("min_row = 500")
    with pytest.raises(StudyError, match='Did you mean "min_rows"'):
        sites.review("west")
    assert "policy.toml has a mistake" in refusals(sites.run)["sites.west"]


@pytest.mark.slow
def test_the_ledger_adds_up_trials_arms_and_runs_and_survives_a_restart(tmp_path):
    sites = Hospitals(tmp_path, methods={"local": {}, "fedavg": {}}, policy="max_epsilon = 17", **PRIVATE).approve()

    def interrupt(site, request, reply):
        if site == "north" and b"TrainRound" in request and b'"round": 2' in request:
            raise KeyboardInterrupt

    sites.listen = interrupt
    with pytest.raises(KeyboardInterrupt):
        sites.run()
    sites.listen = lambda site, request, reply: None
    sites.restart("north")
    first = sites.run()
    assert ledger.spent(sites.kits["north"]) == (2 * 2 * 2.0, pytest.approx(4e-5))
    second = sites.run(out="second")
    assert ledger.spent(sites.kits["north"])[0] == 16
    # The noise owes nothing to what the hub knows, so it is not the same twice.
    assert not rows(first.metrics, metric="loss")["value"].isin(rows(second.metrics, metric="loss")["value"]).any()
    assert "max_epsilon" in refusals(lambda: sites.run(out="third"))["sites.north"]
    assert "16 is spent already" in str(refusals(lambda: sites.review("north", "seed=1")))


def test_a_new_opt_out_holds_at_once_and_ends_the_run_under_way(tmp_path):
    sites, listed = Hospitals(tmp_path, methods={"fedavg": {}}), tmp_path / "out.txt"
    (tmp_path / "north.toml").write_text('path = "north.csv"\nexclude = "out.txt"')
    listed.write_text("P00001\nQ7\n")
    assert "lists 2 ids, of which 1 is in the data" in str(disclosure(sites.review("north")))
    sites.approve().listen = lambda site, request, reply: (
        b'"round": 2' in request and listed.write_text("P00001\nP00002")
    )
    with pytest.raises(RunError, match="Site north refused: its data or opt-outs have changed"):
        sites.run()
    assert "has changed since this run began" in str(refusals(sites.run))
    # It answered on 119 patients before, and two cohorts differ by min_count.
    assert sites.plan().summaries[0].sites["north"].size == 119 - 5


def test_approval_says_what_is_read_and_what_leaves(tmp_path):
    changes = {"privacy": {"secure_sum": True}, "evaluation": {"leave_one_site_out": True, "repeats": 1}}
    sites = Hospitals(tmp_path, patients(dict.fromkeys("abcd", 50)), methods={"fedavg": {}, "transfer": {}}, **changes)
    said = {heading: " ".join(points) for heading, points in disclosure(sites.review("a")).items()}
    assert "50 records of 50 patients" in said["What will be read"]
    assert "Features: age, dose, sex and stage" in said["What will be read"]
    update = "makes to the shared network. Seen by the hub"
    shown = "though totals over different sites can show this site's part"
    assert f"{update}, only in a total over 3 sites, {shown}" in said["What will leave this site"]
    assert "Under transfer the hub may take this site as the source" in said["What will leave this site"]
    assert "whether it holds anything back, and whether a class has under 5" in said["What will leave this site"]
    assert "Under fedavg this site's part could be seen by itself" in said["What protects it"]
    assert "over the 4 training sites, the hub and up to 2 of them could pool" in said["What protects it"]
    (sites.kits["a"] / "policy.toml").write_text(UNMASKED["policy"])
    assert f"{update}, as this site's own part" in str(disclosure(sites.review("a", "privacy.secure_sum=false")))
    assert not list(sites.kits["a"].glob("studies/*"))


def test_a_site_that_only_tests_is_told_how_many_may_collude_in_its_own_totals(tmp_path):
    sites = Hospitals(tmp_path, evaluation={"test_sites": ["west"]})
    assert "over the 3 sites, the hub and any 1 of them" in str(disclosure(sites.review("west"))["What protects it"])


def test_a_study_that_real_sites_cannot_run_is_not_approved(tmp_path):
    sites = Hospitals(tmp_path)
    assert "does not name" in str(refusals(lambda: sites.review("north", "sites={ a = {}, b = {} }")))
    assert "simulate" in refusals(lambda: sites.review("north", "sites={}", "simulate.sites=2"))
    assert "methods" in refusals(lambda: sites.review("north", "methods={ pooled = {} }"))
    named = ["evaluation.leave_one_site_out=true", 'methods={ transfer = { source = "west" } }']
    assert "methods.transfer.source" in refusals(lambda: sites.review("north", *named))


def test_site_intercepts_are_no_secure_sum(tmp_path):
    model = {"type": "logistic", "hidden": None, "site_intercepts": True}
    sites = Hospitals(tmp_path, model=model, methods={"exact": {}}, privacy={"secure_sum": True})
    assert "can have a row for each site" in str(disclosure(sites.review("north"))["What will leave this site"])
    (sites.kits["north"] / "policy.toml").write_text("require_secure_sum = true")
    assert "site_intercepts" in str(refusals(lambda: sites.review("north")))


def test_an_edited_copy_of_the_study_is_no_longer_approved(tmp_path):
    sites = Hospitals(tmp_path).approve()
    (copy,) = sites.kits["south"].glob("studies/*/study.toml")
    copy.write_text(copy.read_text().replace("rounds = 3", "rounds = 30"))
    assert list(refusals(sites.run)) == ["sites.south"]
    assert json.loads(copy.with_name("approval.json").read_text())["format"] == 2
    assert "methods.fedavg.training.rounds was 3, and is now 30" in sites.told[-1]


def test_a_policy_that_an_editor_saved_as_text_is_not_passed_over(tmp_path):
    sites = Hospitals(tmp_path)
    (sites.kits["north"] / "policy.toml.txt").write_text("min_rows = 50")
    with pytest.raises(StudyError, match="would not be read"):
        sites.review("north")
