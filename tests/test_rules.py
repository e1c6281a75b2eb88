"""The six rules of docs/architecture.md."""

import ast
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from consortium import Consortium, flat
from studies import COLUMNS, every_method, fedstudy, patients, rows, train, write_study

import fedstudy as package
from fedstudy.data.records import Part
from fedstudy.federation.failure import Failure
from fedstudy.federation.wire import decode, encode
from fedstudy.methods.alone import TrainAlone
from fedstudy.study.catalogue import TASKS

EVERY_METHOD = every_method()
SOURCE = Path(package.__file__).parent


def envelope(message):
    return json.loads(safetensors.numpy.load(message)["json"].tobytes())


def numbers(folder):
    """Every file whose bytes a rerun must give again."""
    paths = [*folder.glob("*.csv"), *(folder / "models").rglob("*.*")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.suffix != ".html"}


def with_plain_meta(arms):
    """The method meta refuses target codes."""
    return arms | {"meta": arms["meta"] | {"preprocess": {"encode": "onehot"}}}


class TestOneBoundary:
    def test_only_the_simulator_and_a_hospital_make_a_site_or_read_a_studys_data(self):
        def calls(path):
            tree = ast.parse(path.read_text(encoding="utf-8"))
            return {node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and hasattr(node.func, "id")}

        makers = {path.name for path in SOURCE.rglob("*.py") if calls(path) & {"Site", "Splits", "Cohort", "deal"}}
        simulator = {"simulation.py", "simulate.py", "worker_messages.py"}
        assert makers == {*simulator, "site_data.py", "admission.py", "splits.py"}

    @pytest.mark.slow
    def test_every_method_works_with_its_sites_in_another_process(self, tmp_path):
        study = write_study(tmp_path, methods=EVERY_METHOD | {"pooled": False})
        here, apart = Consortium(study, work="here"), Consortium(study, work="apart")
        serve = f"""
import sys, pathlib
from multiprocessing.connection import Connection
from consortium import Consortium
wires = Consortium(pathlib.Path({str(study)!r}), work="apart").wires
requests, replies = Connection(0, writable=False), Connection(1, readable=False)
while name := requests.recv_bytes().decode():
    replies.send_bytes(wires[name](requests.recv_bytes()))
"""
        from multiprocessing.connection import Connection

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", serve], cwd=Path(__file__).parent, **pipes) as sites:
            requests = Connection(os.dup(sites.stdin.fileno()), readable=False)
            replies = Connection(os.dup(sites.stdout.fileno()), writable=False)

            def send(name, request):
                requests.send_bytes(name.encode())
                requests.send_bytes(request)
                return replies.recv_bytes()

            try:
                for name in apart.wires:
                    apart.wires[name] = lambda request, name=name: send(name, request)
                assert apart.fitted_bytes() == here.fitted_bytes()
            finally:
                requests.send_bytes(b"")

    @pytest.mark.slow
    def test_no_reply_grows_with_the_number_of_patients(self, tmp_path):
        from fedstudy.runner.fitting import Fitting

        def reply_shapes(size):
            study = write_study(
                tmp_path / str(size),
                patients({"north": size, "south": size + 7, "west": size}),
                methods=with_plain_meta(every_method(validating=True)),
                training={"keep_best": "auroc"},
                preprocess={"encode": "target"},
                evaluation={"validation": 0.2, "test_sites": ["west"], "repeats": 2},
            )
            sites, seen, kinds = Consortium(study), [], []
            sites.tap(lambda site, request, reply: (seen.append(reply), kinds.append(envelope(request)["kind"])))
            fitting = Fitting(sites.summary, sites.federation, sites.pool, sites.work, sites.work, lambda *_: 0)
            for arm in sites.variant.arms.values():
                fitting.result(arm)
            assert not any(b"P000" in reply for reply in seen)
            return {
                (kind, array.shape[1:])
                for kind, reply in zip(kinds, map(safetensors.numpy.load, seen), strict=True)
                for name, array in reply.items()
                if name != "json"
            }

        small, large = reply_shapes(50), reply_shapes(3000)
        # The search for a median asks about one more round number in each of its 16 passes, at most.
        assert len(small) > 20 and all(kind == "Summarise" and shape[1] < 20 for kind, shape in small ^ large)

    def test_a_sum_cannot_be_asked_of_one_site(self, tmp_path):
        from fedstudy.preprocess.fit_pipeline import Summarise

        sites = Consortium(write_study(tmp_path))
        with pytest.raises(TypeError, match="part of a total"):
            sites.federation.ask({"north": Summarise(arm="local", trials=sites.trials, step=0, fitted={})})


class TestNoCodeTravels:
    def test_messages_and_stored_files_are_json_and_safetensors(self, tmp_path):
        sites, kinds = Consortium(write_study(tmp_path, methods=EVERY_METHOD)), set()
        sites.tap(lambda site, request, reply: kinds.add(envelope(request)["kind"]) or envelope(reply))
        sites.fitted_bytes()
        assert kinds and kinds <= {task.__name__ for task in TASKS}
        stored = [path for path in sites.work.rglob("*") if path.is_file()]
        assert stored and all(envelope(path.read_bytes())["format"] == 1 for path in stored)

    @pytest.mark.parametrize("kind", ["os.system", "fedstudy.methods.alone.TrainAlone", "Predictor", "Task"])
    def test_a_site_runs_only_what_is_on_its_list(self, tmp_path, kind):
        text = json.dumps({"format": 1, "kind": kind, "body": {}})
        request = safetensors.numpy.save({"json": np.frombuffer(text.encode(), np.uint8)})
        reply = Consortium(write_study(tmp_path)).wires["north"](request)
        assert decode(reply, [Failure]).code == "unknown-task"

    def test_a_pickle_is_not_opened(self, tmp_path):
        class Toucher:
            def __reduce__(self):
                return Path.touch, (tmp_path / "touched",)

        reply = Consortium(write_study(tmp_path)).wires["north"](pickle.dumps(Toucher()))
        assert decode(reply, [Failure]).code == "unknown-task"
        assert not (tmp_path / "touched").exists()


def scrambled(table, chosen):
    other = patients({"x": len(table)}, seed=99, gaps=0.3)
    other["age"] *= 40
    return table.assign(**{name: table[name].mask(chosen, other[name]) for name in COLUMNS})


class TestNothingIsFittedOnTestRows:
    @pytest.mark.parametrize(
        "preprocess",
        [{}, {"encode": "target", "impute": "mean"}, {"encode": "ordinal", "scale": "minmax"}],
        ids=str,
    )
    @pytest.mark.slow
    def test_drawn_test_rows_and_a_test_only_site(self, tmp_path, preprocess):
        table = patients()
        settings = {
            "methods": with_plain_meta(EVERY_METHOD),
            "preprocess": preprocess,
            "training": {"keep_best": "f1", "class_weights": True},
            "evaluation": {"repeats": 1, "validation": 0.2, "test_sites": ["west"]},
        }
        before = Consortium(write_study(tmp_path / "a", table, **settings))
        tested = pd.Series(False, table.index)
        for name, site in before.sites.items():
            tested[table.index[table["hospital"] == name][site.rows(before.trials[0], Part.TEST).patients]] = True
        assert tested.sum() == 24 + 16 + 60
        after = Consortium(write_study(tmp_path / "b", scrambled(table, tested), **settings))
        assert after.fitted_bytes() == before.fitted_bytes()

        one_training_row = table.index == tested.idxmin()
        moved = Consortium(write_study(tmp_path / "c", scrambled(table, one_training_row), **settings))
        assert moved.fitted_bytes() != before.fitted_bytes()

    def test_a_fixed_split_without_patient_ids(self, tmp_path):
        table = patients().assign(part=np.resize(["train", "test", "train", "train"], 260))
        settings = {
            "data": {"patient": None, "split": "part"},
            "simulate": {"by": None, "sites": 3},
            "preprocess": {"encode": "target"},
            "methods": EVERY_METHOD | {"meta": EVERY_METHOD["meta"] | {"preprocess": {"encode": "onehot"}}},
        }
        before = Consortium(write_study(tmp_path / "a", table, **settings))
        after = Consortium(write_study(tmp_path / "b", scrambled(table, table["part"] == "test"), **settings))
        assert after.fitted_bytes() == before.fitted_bytes()

    @pytest.mark.parametrize("split", ["iid", "label-skew", "dirichlet"])
    def test_a_patient_is_at_one_site_and_in_one_part(self, tmp_path, split):
        table = patients(gaps=0)
        table["dose"] = np.arange(260) % 90  # tells the patient from inside a site
        table["patient"] = [f"P{number}" for number in table["dose"]]
        simulate = {"by": None, "sites": 3, "split": split, "holdout": 0.2}
        sites = Consortium(write_study(tmp_path, table, simulate=simulate, evaluation={"folds": 3}))
        for trial in sites.trials:
            groups = [site.rows(trial, part).features[:, 1] for site in sites.sites.values() for part in Part]
            assert sum(map(len, groups)) == 260
            assert sorted(patient for group in groups for patient in set(group)) == list(range(90))

    @pytest.mark.slow
    def test_target_encoding_finds_nothing_in_noise(self, tmp_path):
        levels, scores = list(range(40)), []
        columns = {f"c{at}": {"type": "category", "levels": levels} for at in range(19)}
        for seed in range(10):
            rng = np.random.default_rng(seed)
            table = pd.DataFrame({name: rng.integers(40, size=800) for name in columns})
            table["outcome"] = np.where(rng.random(800) < 0.2, "yes", "no")
            study = write_study(
                tmp_path / str(seed),
                table,
                data={"columns": columns, "patient": None},
                simulate={"by": None, "sites": 2},
                preprocess={"encode": "target"},
                training={"rounds": 2, "batch_size": 64},
                evaluation={"repeats": 4},
            )
            scores.append(rows(train(study).summary, site="mean", metric="auroc")["mean"].to_numpy())
        assert np.mean(scores, axis=0) == pytest.approx([0.5] * 3, abs=0.03)


class TestMethodsAreComparedFairly:
    def test_with_one_site_and_plain_sgd_every_method_is_the_same_training(self, tmp_path):
        """Any difference in split, first weights, batch order, rate or epochs would show."""
        methods = {"local": {}, "pooled": {}, "transfer": {}, "fedavg": {}, "fedprox": {"mu": 0}}
        training = {"optimizer": "sgd", "lr_decay": 0.8, "learning_rate": 0.2}
        sites = Consortium(write_study(tmp_path, patients({"north": 90}), methods=methods, training=training))
        alone = flat(sites.weights("local", "north"))
        assert np.array_equal(flat(sites.weights("transfer", "north")), alone)
        for arm in ("fedavg", "fedprox"):
            np.testing.assert_allclose(flat(sites.weights(arm)), alone, atol=1e-6)

    def test_all_start_from_the_same_weights_and_get_the_same_epochs(self, tmp_path):
        methods = {name: arm for name, arm in EVERY_METHOD.items() if name not in ("majority", "exact", "meta")}
        methods["scaffold"] = {"training": {"optimizer": "sgd"}}
        sites = Consortium(write_study(tmp_path, methods=methods, training={"learning_rate": 1e-30}))
        starts = [flat(predictor.weights) for arm in methods for predictor in sites.predictors(arm).values()]
        assert len(starts) == 24 and all(np.array_equal(start, starts[0]) for start in starts)
        assert not np.array_equal(starts[0][0], starts[0][1])
        assert {int(epochs) for arm in methods for kept in sites.fit(arm).kept.values() for epochs in kept} == {6}

    def test_the_pool_holds_the_sites_own_training_rows(self, tmp_path):
        sites = Consortium(write_study(tmp_path, evaluation={"test_sites": ["west"], "validation": 0.1}))
        pooled = sites.pool.wires["pooled"].__self__.rows(sites.trials[2], Part.TRAIN)
        own = [sites.training_rows(name, trial=2).features for name in ("north", "south")]
        np.testing.assert_array_equal(pooled.features, np.vstack(own))

    def test_local_owes_nothing_to_other_sites(self, tmp_path):
        table, settings = patients(), {"preprocess": {"encode": "target"}, "training": {"class_weights": True}}
        before = Consortium(write_study(tmp_path / "a", table, **settings)).fitted_bytes()
        after = Consortium(write_study(tmp_path / "b", scrambled(table, table["hospital"] != "west"), **settings))
        assert {key for key, fitted in after.fitted_bytes().items() if fitted == before[key]} == {("local", "west")}


class TestRunsRepeat:
    @pytest.mark.parametrize("patient", ["patient", None])
    @pytest.mark.parametrize("simulate", [{"holdout": 30}, {"by": None, "sites": 3, "split": "dirichlet"}], ids=str)
    @pytest.mark.slow
    def test_row_order_changes_nothing(self, tmp_path, patient, simulate):
        table = pd.concat([patients(), patients().head(15)])
        settings = {"data": {"patient": patient}, "simulate": simulate, "evaluation": {"repeats": 2}}
        first = train(write_study(tmp_path / "a", table, **settings))
        second = train(write_study(tmp_path / "b", table.sample(frac=1, random_state=1), **settings))
        assert numbers(first.folder) == numbers(second.folder)
        counted = rows(first.cohort, site="all", item="included", statistic="patients")["value"].item()
        assert counted == (260 if patient else 275)

    def test_an_arms_name_and_place_and_the_sites_order_change_nothing(self, tmp_path):
        fedavg = {"type": "fedavg", "participation": 0.67}
        first = Consortium(write_study(tmp_path / "a", methods={"local": {}, "one": fedavg}))
        simulate = {"only": ["west", "north", "south"]}
        second = Consortium(write_study(tmp_path / "b", methods={"other": fedavg, "pooled": {}}, simulate=simulate))
        assert encode(first.fit("one").shared) == encode(second.fit("other").shared)

    def test_another_seed_changes_the_numbers(self, tmp_path):
        study = write_study(tmp_path)
        assert Consortium(study, work="a").fitted_bytes() != Consortium(study, work="b", seed=1).fitted_bytes()

    @pytest.mark.slow
    def test_a_killed_run_resumes_to_the_unbroken_runs_numbers(self, tmp_path):
        training = {"rounds": 6, "keep_best": "auroc"}
        evaluation = {"validation": 0.2, "final_fit": True}
        study = write_study(tmp_path, methods=EVERY_METHOD, training=training, evaluation=evaluation)
        unbroken = train(study, tmp_path / "unbroken")
        die_in_round_3 = """
import os, signal, sys, pathlib
from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.variant_run import run_plan
from fedstudy.federation.serving import ServingSite
from fedstudy.federation.site import Site
from test_rules import envelope
handle = ServingSite.handle
def dying(site, request):
    reply, body = handle(site, request), envelope(request)["body"]
    if (body.get("arm"), body.get("round"), site.name) == (sys.argv[1], 3, "south"):
        os.kill(os.getpid(), signal.SIGKILL)
    return reply
ServingSite.handle = dying
run_plan(plan_file(pathlib.Path(sys.argv[2]), {}), pathlib.Path(sys.argv[3]))
"""
        for arm in ("local", "fedavg"):
            command = [sys.executable, "-c", die_in_round_3, arm, study, tmp_path / "out"]
            assert subprocess.run(command, cwd=Path(__file__).parent, check=False).returncode == -signal.SIGKILL
        assert fedstudy("report", tmp_path / "out").returncode == 2
        assert fedstudy("run", study, "--out", tmp_path / "out").returncode == 0
        assert numbers(tmp_path / "out") == numbers(unbroken.folder)

    @pytest.mark.slow
    def test_ctrl_c_stops_in_the_middle_of_a_round(self, tmp_path):
        study = write_study(tmp_path, training={"rounds": 1, "local_epochs": 100_000})
        command = [sys.executable, "-m", "fedstudy", "run", study, "--out", tmp_path / "out"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
            try:
                while "llvmlite" not in Path(f"/proc/{run.pid}/maps").read_text() and run.poll() is None:
                    time.sleep(0.1)
                time.sleep(5)
                run.send_signal(signal.SIGINT)
                message = run.communicate(timeout=60)[1]
            finally:
                run.kill()
        assert run.returncode == 1 and "resumes" in message and "Traceback" not in message


class TestTasksCanBeRepeated:
    def test_sending_every_task_twice_changes_nothing(self, tmp_path):
        study = write_study(tmp_path, methods=EVERY_METHOD)
        twice, repeated = Consortium(study, work="twice"), []
        twice.tap(lambda site, request, reply: repeated.append(twice.sites[site].handle(request) == reply))
        assert twice.fitted_bytes() == Consortium(study, work="once").fitted_bytes()
        assert len(repeated) > 50 and all(repeated)

    def test_a_round_cannot_be_skipped(self, tmp_path):
        sites = Consortium(write_study(tmp_path))
        task = TrainAlone(arm="local", trials=sites.trials, round=2, epochs=6, borrowed=None, screened=False)
        assert decode(sites.wires["north"](encode(task)), [Failure]).code == "lost"

    @pytest.mark.parametrize("arm", ["local", "fedavg"])
    def test_the_coordinator_goes_on_from_the_last_whole_round(self, tmp_path, arm):
        study = write_study(tmp_path, training={"rounds": 6})

        def stop_after_four(done):
            if done > 0.6:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            Consortium(study).fit(arm, advance=stop_after_four)
        resumed, rounds = Consortium(study), set()
        resumed.tap(lambda site, request, reply: rounds.add(envelope(request)["body"].get("round")))
        resumed.fit(arm)
        assert rounds - {None} == {5, 6}
