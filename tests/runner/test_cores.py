"""Work that runs side by side on threads."""

import threading

import pytest
from studies import patients, train, write_study

import fedstudy
from fedstudy.cores import VARIABLE, job_count, side_by_side, using_jobs
from fedstudy.federation.serving import ServingSite
from fedstudy.methods import trees
from fedstudy.runner.planning import simulation


def test_results_keep_the_order_of_the_pieces_when_the_first_ends_last():
    last_is_done = threading.Event()

    def square(number):
        assert number or last_is_done.wait(30)
        if number == 9:
            last_is_done.set()
        return number**2

    with using_jobs(2):
        assert side_by_side(square, range(10)) == [number**2 for number in range(10)]


def test_nested_work_takes_only_the_cores_that_are_left():
    outer, inner, threads = threading.Barrier(2, timeout=30), threading.Barrier(2, timeout=30), {}

    def piece(name):
        outer.wait()
        threads[name] = set(side_by_side(lambda _: threading.get_ident(), range(50)))
        inner.wait()

    with using_jobs(2):
        side_by_side(piece, "ab")
    assert len(threads["a"]) == len(threads["b"]) == 1 and threads["a"] != threads["b"]


def test_an_error_on_another_thread_is_raised_and_frees_its_core():
    both, main = threading.Barrier(2, timeout=30), threading.get_ident()

    def fail_elsewhere(_):
        both.wait()
        if threading.get_ident() != main:
            raise KeyError

    with using_jobs(2):
        for _ in range(3):
            with pytest.raises(KeyError):
                side_by_side(fail_elsewhere, "ab")


def test_the_option_overrules_the_environment(monkeypatch):
    monkeypatch.setenv(VARIABLE, " 3 ")
    assert job_count() == 3
    with using_jobs(5):
        assert job_count() == 5
    monkeypatch.setenv(VARIABLE, "all")
    with pytest.raises(fedstudy.StudyError, match='"all" is not a number of cores'):
        job_count()


@pytest.mark.parametrize(
    "model", ["logistic", *(pytest.param(one, marks=pytest.mark.slow) for one in ("mlp", "boosting"))]
)
def test_large_sites_answer_on_several_threads_and_give_the_same_bytes(tmp_path, monkeypatch, model):
    for module in (simulation, trees):
        monkeypatch.setattr(module, "LARGE", 1)
    threads, handle = set(), ServingSite.handle
    monkeypatch.setattr(ServingSite, "handle", lambda *given: threads.add(threading.get_ident()) or handle(*given))
    methods = {"local": {}, "fedavg" if model == "mlp" else "exact": {}}
    keys = {"type": model, "hidden": None} | ({"trees": 5} if model == "boosting" else {})
    study = write_study(tmp_path, patients(), model=keys, methods=methods)
    found = {}
    for jobs in (1, 3):
        with using_jobs(jobs):
            folder = train(study, tmp_path / str(jobs)).folder
        found[jobs] = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.csv")}
        assert (len(threads) > 1) == (jobs > 1)
    assert found[1] == found[3] != {}
