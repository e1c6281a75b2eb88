"""`fedstudy.run` tells what it does, and can be cancelled and resumed."""

import threading
import warnings
from contextlib import closing

import pytest
from hospitals import write_sites
from pandas.testing import assert_frame_equal
from studies import arm, patients, train, write_study
from transport.processes import PATIENCE, Network

import fedstudy
from fedstudy import api
from fedstudy.api import CancelledError, Finished, Planned, Progress, Remark, Waiting
from fedstudy.cli.main import app

SMALL = {"evaluation": {"repeats": 1}, "training": {"rounds": 8, "local_epochs": 1}}
TWINS = {"a": {"seed": 1}, "b": {"seed": 1}}


@pytest.mark.slow
def test_a_run_tells_its_remarks_its_plan_its_progress_and_its_end(tmp_path):
    study, events = write_study(tmp_path, methods={"fedavg": {}}, variants=TWINS, **SMALL), []
    results = fedstudy.run(study, tmp_path / "out", changes={"training.rounds": 2}, on_event=events.append)
    remark, planned, *progress, finished = events
    assert isinstance(remark, Remark) and "are the same study" in remark.text
    assert planned == Planned({"a": ["fedavg"], "b": ["fedavg"]})
    assert [event for event in progress if event.done == 1] == [
        Progress("a", "fedavg", 1, 0.5),
        Progress("b", "fedavg", 1, 1),
    ]
    assert [event.overall for event in progress] == sorted(event.overall for event in progress)
    assert finished == Finished(results) and (results.folder / "report.html").is_file()
    assert results.history["round"].max() == 2


def test_with_no_listener_a_remark_is_a_warning_at_the_callers_line(tmp_path):
    study, cancel = write_study(tmp_path, variants=TWINS), threading.Event()
    cancel.set()
    with pytest.raises(CancelledError):
        fedstudy.run(study, tmp_path / "out", cancel=cancel)
    assert not (tmp_path / "out").exists()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The variants a and b are the same study", module=__name__)
        with pytest.raises(UserWarning):
            fedstudy.run(study, tmp_path / "out")


class AfterLooks:
    """Is set once it has been looked at so often, which can be in the middle of a site's task."""

    def __init__(self, looks):
        self.left = looks

    def is_set(self):
        self.left -= 1
        return self.left < 0


@pytest.mark.slow
def test_a_run_that_is_cancelled_again_and_again_ends_in_the_unbroken_numbers(tmp_path):
    methods = {"local": {}, "scaffold": arm("scaffold"), "exact": arm("exact", "logistic")}
    study, stopped_in = write_study(tmp_path, methods=methods, **SMALL), set()
    for looks in range(37, 10_000, 37):
        events = []
        try:
            results = fedstudy.run(study, tmp_path / "broken", on_event=events.append, cancel=AfterLooks(looks))
            break
        except CancelledError:
            assert not any(isinstance(event, Finished) for event in events)
            stopped_in |= {event.arm for event in events[-1:] if isinstance(event, Progress)}
    assert stopped_in == set(methods)
    for name, table in train(study).tables.items():
        assert_frame_equal(results.tables[name], table, check_exact=True)


def cancelled_at(stop, study, out, **options):
    """Cancels at the first event that `stop` accepts, and returns that event and those after it."""
    cancel, events = threading.Event(), []

    def listen(event):
        if cancel.is_set() or stop(event):
            cancel.set()
            events.append(event)

    with pytest.raises(CancelledError):
        fedstudy.run(study, out, on_event=listen, cancel=cancel, **options)
    return events


def half_way(event):
    return isinstance(event, Progress) and event.done > 0.4


def test_no_further_round_is_trained_after_a_cancel(tmp_path):
    assert len(cancelled_at(half_way, write_study(tmp_path, **SMALL), tmp_path / "out")) == 1


def test_check_returns_the_cohorts_and_what_real_sites_would_withhold(tmp_path):
    checked = api.check(write_study(tmp_path, patients({"north": 150, "south": 120, "tiny": 4})), {"seed": 3})
    (summary,), (rehearsal,) = checked.summaries, checked.rehearsals
    assert summary.training["north"] == 150 and summary.variant.origin.seed == 3
    assert not summary.sites["tiny"].too_small and rehearsal.sites["tiny"].too_small


@pytest.mark.slow
def test_across_hospitals_a_cancel_ends_a_wait_or_a_training_and_the_run_resumes(tmp_path):
    sites = ["north", "south"]
    study = write_sites(tmp_path, patients(dict.fromkeys(sites, 120)), methods={"fedavg": {}}, **SMALL)
    with closing(Network(tmp_path, sites)) as network:
        out, hub = tmp_path / "real", {"hub": network.folder, "wait": PATIENCE}
        assert cancelled_at(lambda event: True, study, out, **hub) == [Waiting(("north", "south"), (), True)]
        network.python("-m", "fedstudy", "hub", "start", network.folder).says("The hub is ready")
        assert cancelled_at(lambda event: True, study, out, **hub)[0].offline == ("north", "south")
        for site in sites:
            approve = ["approve", network.kit(site), study, "--source", tmp_path / f"{site}.toml", "--yes"]
            app(["site", *map(str, approve)], standalone_mode=False)
            network.python("-m", "fedstudy", "site", "start", network.kit(site))
        assert len(cancelled_at(half_way, study, out, **hub)) == 1
        events = []
        resumed = fedstudy.run(study, out, on_event=events.append, **hub)
    assert min(event.done for event in events if isinstance(event, Progress) and event.done) > 0.4
    assert_frame_equal(resumed.history, train(study).history, check_exact=True)
