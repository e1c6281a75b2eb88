"""A study from a notebook: DataFrames in place of files, and a dict in place of the study file."""

import threading
import tomllib

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from studies import COLUMNS, arm, patients, scorable, train, write_study

import fedstudy
from fedstudy import StudyError
from fedstudy.api import CancelledError, Progress
from fedstudy.results.run_record import read_record
from fedstudy.runner.planning.plan import plan_file
from fedstudy.testing.sample_study import write_sites

QUICK = {"methods": {"exact": arm("exact", "logistic")}, "evaluation": {"repeats": 2}}


def fingerprints(study, data=None):
    return {name: site.fingerprint for name, site in plan_file(study, {}, data).summaries[0].sites.items()}


def tables_of(study):
    return tomllib.loads(study.read_text(encoding="utf-8"))


@pytest.mark.slow
def test_a_dict_and_a_frame_give_the_numbers_of_the_files_and_leave_no_row_on_disk(tmp_path):
    table = patients()
    study, before = write_study(tmp_path, table, **QUICK), table.copy(deep=True)
    filed = train(study)
    framed = fedstudy.run(tables_of(study) | {"source": None}, tmp_path / "framed", data=table)
    for name in filed.tables:
        assert_frame_equal(framed.tables[name], filed.tables[name], check_exact=True)
    assert read_record(framed.folder).variants == read_record(filed.folder).variants
    assert_frame_equal(table, before)
    assert [path for path in framed.folder.rglob("*.*") if b"P000" in path.read_bytes()] == []

    model, new = fedstudy.load_model(framed.folder / "models/main/exact"), scorable(table)
    new.to_csv(tmp_path / "new.csv", index=False)
    assert_frame_equal(model.predict(new.set_index("patient")), model.predict(tmp_path / "new.csv"))


def test_frames_stand_in_for_some_or_all_sites_with_their_recoding_and_opt_outs(tmp_path):
    table = patients()
    study = tables_of(write_sites(tmp_path, table, **QUICK))
    (tmp_path / "out.txt").write_text("P00003\n", encoding="utf-8")
    for name, site in study["sites"].items():
        site["path"] = tmp_path / f"{name}.csv"
    whole = fingerprints(study)
    study["sites"]["north"] |= {"exclude": tmp_path / "out.txt", "columns": {"dose": {"multiply": np.float64(2)}}}
    filed, frames = fingerprints(study), dict(list(table.groupby("hospital")))
    assert filed["north"] != whole["north"]
    (tmp_path / "north.csv").unlink()
    assert fingerprints(study, frames) == fingerprints(study, {"north": frames["north"]}) == filed
    said = repr(fedstudy.check(fedstudy.load_study(study), data=frames))
    assert "north: 119 patients" in said and "out.txt" in said


TYPED = {
    "categoricals": lambda table: table.astype(dict.fromkeys(["sex", "stage", "outcome", "hospital"], "category")),
    "categorical numbers": lambda table: table.astype({"age": "float32"}).astype({"age": "category"}),
    "nullable": lambda table: table.assign(age=table["age"].round()).convert_dtypes(),
    "arrow": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda table: table.astype(object),
    "float32": lambda table: table.astype({"age": "float32"}),
    "every digit": lambda table: table.assign(age=table["age"] / 7),
    "repeated index": lambda table: table.sample(frac=1, random_state=0).set_axis([7] * len(table)),
    "ids as index": lambda table: table.set_index(["hospital", "patient"]),
    "ids as both": lambda table: table.set_index("patient", drop=False),
    "empty rows": lambda table: table.reindex(range(-2, len(table))),
}


@pytest.mark.parametrize("kind", TYPED)
def test_a_frame_of_any_types_is_read_as_its_csv_is(tmp_path, kind):
    study, frame = write_study(tmp_path, **QUICK), TYPED[kind](patients())
    frame.to_csv(tmp_path / "data.csv", index=kind == "ids as index")
    filed, framed = (plan_file(study, {}, data).summaries[0] for data in (None, frame))
    assert [one.fingerprint for one in framed.sites.values()] == [one.fingerprint for one in filed.sites.values()]
    assert framed.undealt == filed.undealt and framed.sites["north"].people == 120


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_dates_booleans_and_numbers_for_names_are_read_as_in_a_csv(tmp_path, zone):
    table, rng = patients(), np.random.default_rng(0)
    start = pd.Timestamp("2020-01-01 01:00", tz=zone) + pd.to_timedelta(rng.integers(300, size=len(table)), "D")
    frame = table.assign(
        outcome=table["outcome"] == "yes",
        sex=(table["sex"] == "m").astype("boolean").mask(table["sex"].isna()),
        seen=start,
        left=(start + pd.to_timedelta(rng.integers(1, 400, size=len(table)), "D")).date,
    ).rename(columns={"age": 7})
    columns = {7 if name == "age" else name: column for name, column in COLUMNS.items()}
    columns["sex"] = {"type": "category", "levels": (False, True)}
    data = {"outcome": "survival", "label": "outcome", "classes": np.unique(frame["outcome"]), "columns": columns}
    study = {
        "name": "Dates",
        "data": data | {"time": {"from": "seen", "to": "left"}},
        "source": {"path": tmp_path / "data.csv"},
        "simulate": {"by": "hospital"},
        "model": {"type": "cox"},
        "methods": {"exact": {}},
    }
    frame.to_csv(tmp_path / "data.csv", index=False)
    assert fingerprints(study, frame) == fingerprints(study)


def test_a_run_resumes_on_the_same_rows_and_on_no_others(tmp_path):
    table, cancel = patients(), threading.Event()
    study, out = write_study(tmp_path, table, **QUICK), tmp_path / "out"
    with pytest.raises(CancelledError):
        fedstudy.run(
            study, out, data=table, cancel=cancel, on_event=lambda one: isinstance(one, Progress) and cancel.set()
        )
    other = table.assign(age=table["age"].mask(table["patient"] == "P00000", 44.4))
    with pytest.raises(StudyError, match="The data of north has changed"):
        fedstudy.run(study, out, data=other)
    assert len(fedstudy.run(study, out, data=table[::-1]).metrics)


TABLE = patients()
NORTH = TABLE[TABLE["hospital"] == "north"]


@pytest.mark.parametrize(
    ("write", "data", "changes", "message"),
    [
        (write_study, {"north": NORTH}, {}, r"deals out one table with \[simulate\]"),
        (write_sites, TABLE, {}, "a dict with one for each of north, south and west"),
        (write_sites, {"nort": NORTH}, {}, 'no site "nort". Did you mean "north"'),
        (write_sites, {"north": NORTH, "west": NORTH.copy()}, {}, "north and west have the same rows"),
        (write_sites, {"north": NORTH.drop(columns="age")}, {}, 'The DataFrame of north, column "age"'),
        (write_sites, {}, {}, "neither a pandas DataFrame nor a dict"),
        (write_study, TABLE.to_dict("list"), {}, "neither a pandas DataFrame nor a dict"),
        (write_study, TABLE.reindex(range(-1, 260)).assign(note="seen"), {}, "no patient id in row 1"),
        (write_study, TABLE[:0], {}, "It has no rows of data"),
        (write_study, pd.concat({"first": TABLE}, axis=1), {}, "several levels of names"),
        (write_study, pd.concat([TABLE, TABLE["age"]], axis=1), {}, "Columns 3 and 8 all have this name"),
        (write_study, TABLE.assign(age=pd.Timedelta(days=3)), {}, 'column "age"'),
        (write_study, TABLE, {"vary": {"source.path": ["a.csv", "b.csv"]}}, "variants read different data"),
        (write_study, TABLE.drop(columns="age"), {"seeed": 1}, r'(?s)seeed.*The DataFrame, column "age"'),
    ],
)
def test_frames_that_do_not_fit_the_study_are_refused(tmp_path, write, data, changes, message):
    with pytest.raises(StudyError, match=message):
        fedstudy.check(write(tmp_path, **QUICK), changes, data=data)


def test_frames_are_not_for_hubs_images_or_the_study_itself(tmp_path):
    study = write_sites(tmp_path, **QUICK)
    with pytest.raises(StudyError, match="Real hospitals read their own data"):
        fedstudy.run(study, tmp_path / "out", hub=tmp_path / "hub", data={"north": NORTH})
    assert not (tmp_path / "out").exists()
    with pytest.raises(StudyError, match=r"source.path: .* type DataFrame. Give it with data="):
        fedstudy.load_study(tables_of(study) | {"source": {"path": TABLE}})
    images = {"name": "Tiles", "data": {"kind": "image", "classes": [0, 1]}, "simulate": {"sites": 2}}
    with pytest.raises(StudyError, match="A DataFrame gives the rows of a table"):
        fedstudy.check(images | {"model": {"type": "cnn", "weights": "random"}, "methods": {"fedavg": {}}}, data=TABLE)
