import re
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from studies import fedstudy, patients, write_study

from fedstudy.data.readers.reader import read_source
from fedstudy.data.schema import Schema
from fedstudy.draft.harmonise.source_draft import draft_source
from fedstudy.problems import StudyError
from fedstudy.study.loading.load import load_study
from fedstudy.study.loading.source_file import load_source

ROWS = 120
NUMBER = {"type": "number"}


def category(*levels, **keys):
    return {"type": "category", "levels": list(levels), **keys}


def cycle(*values):
    return [values[row % len(values)] for row in range(ROWS)]


def spread(low, high):
    return np.random.default_rng(0).uniform(low, high, ROWS).round(2)


@dataclass
class Drafted:
    out: Path
    schema: Schema
    text: str
    remarks: list[str]

    @property
    def settled(self):
        return {name: rule for name, rule in tomllib.loads(self.text)["columns"].items() if name not in self.marked}

    @property
    def marked(self):
        return tomllib.loads("\n".join(re.findall(r"^# (\S+ = \{.*\})$", self.text, re.MULTILINE)))

    def said(self, name):
        (remark,) = (each for each in self.remarks if each.startswith(f"DECIDE {name}:"))
        return remark

    def read(self):
        return read_source(self.schema, load_source(self.out, self.schema)).parsed

    def accept(self):
        """What a person does who agrees with every proposal."""
        text = re.sub(r'^\S+ = \{ from = "UNDECIDED" \}$', "", self.text, flags=re.MULTILINE)
        self.out.write_text(re.sub(r"^# (\S+ = \{.*\})$", r"\1", text, flags=re.MULTILINE), encoding="utf-8")
        return self.read()


def drafted(study, data, out, **options):
    draft = draft_source(study, data, out, **options)
    out.write_text(draft.text, encoding="utf-8")
    return Drafted(out, study.variants[0].schema, draft.text, draft.remarks)


def study_of(folder, columns, changes=None, **data):
    path = write_study(folder, data={"columns": columns, "patient": None} | data)
    (folder / "data.csv").unlink()  # the study's own data is never opened
    return load_study(path, changes)


@pytest.fixture
def harmonise(tmp_path):
    def draft(columns, table, changes=None, **data):
        pd.DataFrame({"outcome": cycle("no", "yes")} | table).to_csv(tmp_path / "ours.csv", index=False)
        return drafted(study_of(tmp_path, columns, changes, **data), tmp_path / "ours.csv", tmp_path / "source.toml")

    return draft


@pytest.mark.parametrize(
    ("levels", "values", "places"),
    [
        (["female", "male"], ["M", "F"], [1, 0]),
        (["f", "m"], ["Male", "Female"], [1, 0]),
        (["female", "male"], ["2_male", "1_female"], [1, 0]),
        (["no", "yes"], ["TRUE", "FALSE"], [1, 0]),
        (["no", "yes"], ["ja", "nein", "unknown"], [1, 0, np.nan]),
        (["alert", "drowsy", "unconscious"], ["U", "A", "D"], [2, 0, 1]),
        (["1-2", "3"], ["III", "I", "II"], [1, 0, 0]),
        (["I", "II", "III/IV"], [4, 3, 2, 1], [2, 2, 1, 0]),
        (["1", "2", "3"], ["Grade III", "Grade I", "Grade II"], [2, 0, 1]),
        (["<=20", "20-50", ">50"], ["over 50", "≤ 20", "20 to 50"], [2, 0, 1]),
    ],
)
def test_levels_that_can_be_known_are_settled(harmonise, levels, values, places):
    draft = harmonise({"x": category(*levels)}, {"x": cycle(*values)})
    assert not draft.marked
    np.testing.assert_array_equal(draft.read().features[:, 0], cycle(*places))


@pytest.mark.parametrize(
    ("levels", "values", "recoding"),
    [
        (["female", "male"], [1, 2], {"1": "female", "2": "male"}),
        (["no", "yes"], [0, 1, 9], {"0": "no", "1": "yes"}),
        (["0", "1"], [1, 2], {"1": "0", "2": "1"}),
        (["<=20", "20-50", ">50"], [1, 2, 3], {"1": "<=20", "2": "20-50", "3": ">50"}),
        (["no", "yes"], ["alive", "dead"], {"alive": "no", "dead": "yes"}),
        (["I", "II"], ["I", "IIa", "IIb"], {"I": "I", "IIa": "II", "IIb": "II"}),
        (["female", "male"], ["H", "M"], {"H": "?", "M": "male"}),
        (["1", "2", "3+"], [1, 2, 3, 4, 99], {"3": "3+", "4": "3+"}),
    ],
)
def test_levels_that_cannot_be_known_are_marked_and_stop_reading(harmonise, levels, values, recoding):
    draft = harmonise({"x": category(*levels)}, {"x": cycle(*values)})
    assert draft.marked["x"]["map"] == recoding
    with pytest.raises(StudyError, match=r"UNDECIDED.*source\.columns\.x"):
        draft.read()


def test_a_label_in_bare_codes_is_never_settled(harmonise):
    draft = harmonise({"age": NUMBER}, {"age": spread(20, 90), "outcome": cycle(0, 0, 1)})
    assert '"0" in 80 rows and "1" in 40 rows' in " ".join(draft.text.replace("#", "").split())
    with pytest.raises(StudyError, match=r"source\.columns\.outcome"):
        draft.read()
    assert draft.accept().labels.tolist() == cycle(0, 0, 1)


def test_value_labels_say_what_codes_mean(tmp_path):
    table = pd.DataFrame({"sex": cycle(1, 2, 9), "outcome": cycle(1, 2)})
    labels = {"sex": {1: "Man", 2: "Woman", 9: "Unknown"}, "outcome": {1: "Yes", 2: "No"}}
    pyreadstat.write_sav(table, tmp_path / "ours.sav", variable_value_labels=labels)
    study = study_of(tmp_path, {"sex": category("female", "male")})
    parsed = drafted(study, tmp_path / "ours.sav", tmp_path / "source.toml").read()
    np.testing.assert_array_equal(parsed.features[:, 0], cycle(1, 0, np.nan))
    assert parsed.labels.tolist() == cycle(1, 0)


@pytest.mark.parametrize(
    ("levels", "places"),
    [(["<=20", "20-50", ">50"], [0, 0, 1, 1, 1, 2]), (["<20", "20-50", ">=50"], [0, 1, 1, 1, 2, 2])],
)
def test_cuts_put_a_bound_where_the_levels_do(harmonise, levels, places):
    draft = harmonise({"x": category(*levels)}, {"x": cycle(19.9, 20, 20.1, 49.9, 50, 50.1)})
    assert draft.read().features[:, 0].tolist() == cycle(*places)


@pytest.mark.parametrize("levels", [["0-20", "20-60"], ["0-19", "20-60"], ["18-30", ">30"]])
def test_a_number_that_the_levels_leave_open_is_marked(harmonise, levels):
    draft = harmonise({"x": category(*levels)}, {"x": cycle(10, 19.5, 20, 40)})
    assert "no level or to two" in draft.said("x")


@pytest.mark.parametrize(
    ("name", "column", "header", "values", "factor"),
    [
        ("weight", {"unit": "kg"}, "Weight (lb)", (110, 250), 0.453592),
        ("age", {"unit": "years"}, "age_months", (240, 900), 1 / 12),
        ("glucose", {"unit": "mmol/L"}, "glucose_mg_dl", (70, 200), 1 / 18.016),
        ("height", {"unit": "cm", "range": [100, 230]}, "height", (1.5, 2), 100),
        ("creatinine", {"unit": "µmol/L", "range": [0, 1500]}, "creatinine", (0.5, 3), 88.4),
        ("share", {"range": [0, 1]}, "share", (10, 90), 0.01),
        ("size", category("<=20", "20-50", ">50", unit="mm"), "size", (0.5, 9), 10),
    ],
)
def test_another_unit_is_proposed_but_never_applied(harmonise, name, column, header, values, factor):
    draft = harmonise({name: NUMBER | column}, {header: spread(*values)})
    assert draft.marked[name]["multiply"] == pytest.approx(factor, rel=1e-4)
    with pytest.raises(StudyError, match="no such column"):
        draft.read()
    assert not np.isnan(draft.accept().features).any()


def test_a_unit_that_no_factor_converts_is_marked(harmonise):
    draft = harmonise({"temperature": NUMBER | {"unit": "°C"}}, {"Temperature (°F)": spread(96, 104)})
    assert draft.marked == {"temperature": {"from": "Temperature (°F)"}}


def test_sentinels_are_marked_unless_the_range_removes_them(harmonise):
    columns = {"pulse": NUMBER, "pressure": NUMBER, "age": NUMBER | {"range": [18, 110]}, "count": NUMBER}
    table = {"pulse": spread(50, 120), "pressure": spread(90, 180), "age": spread(20, 90), "count": cycle(*range(30))}
    table["pulse"][:5], table["pressure"][:5], table["age"][:5] = 999, 0, -99
    draft = harmonise(columns, table)
    assert {name: rule["missing"] for name, rule in draft.marked.items()} == {"pulse": [999], "pressure": [0]}
    assert np.isnan(draft.accept().features).sum(axis=0).tolist() == [5, 5, 5, 0]


def test_text_among_numbers_is_marked_in_the_readers_words(harmonise):
    draft = harmonise({"crp": NUMBER}, {"crp": ["<5", "?", *spread(5, 90)[2:]]})
    assert "starts with < or > in row 2" in draft.said("crp")
    assert draft.marked["crp"]["missing"] == ["?"]


def test_names_synonyms_and_values_find_columns(harmonise):
    columns = {
        "sex": category("female", "male", synonyms=["gender"]),
        "haemoglobin": NUMBER | {"unit": "g/dL"},
        "weight": NUMBER,
        "smoking": category("never", "former", "current"),
        "lactate": NUMBER,
    }
    table = {
        "GENDER": cycle("F", "M"),
        "Hemoglobin [g/dl]": spread(9, 17),
        "birth_weight": spread(2, 5),
        "q17": cycle("never", "former", "current"),
    }
    draft = harmonise(columns, table)
    origins = {name: rule["from"] for name, rule in draft.settled.items()}
    assert origins == {"outcome": "outcome", "sex": "GENDER", "haemoglobin": "Hemoglobin [g/dl]"}
    assert draft.marked == {"weight": {"from": "birth_weight"}, "smoking": {"from": "q17"}, "lactate": {"absent": True}}
    assert draft.remarks[0].startswith("Overlap: 4 of the study's 5 features (80%) found, of which 2 settled")
    assert "# Overlap: 4 of the study's 5 features" in draft.text
    with pytest.raises(StudyError) as raised:
        draft.read()
    assert len(raised.value.problems) == 3


def test_ties_are_marked_and_a_column_serves_once(harmonise):
    columns = {name: NUMBER | {"synonyms": ["bp"]} for name in ("systolic", "diastolic")}
    columns["mass"] = NUMBER | {"synonyms": ["weight", "wt"]}
    draft = harmonise(columns, {"bp": spread(60, 180), "weight": spread(50, 99), "wt": spread(40, 90)})
    assert draft.marked == {"systolic": {"from": "bp"}, "diastolic": {"absent": True}, "mass": {"from": "weight"}}
    assert 'the study\'s "diastolic"' in draft.said("systolic")
    assert 'could also be "wt"' in draft.said("mass")


def test_patient_and_split_columns(harmonise):
    table = {"age": spread(20, 90), "MRN": [f"H{row // 2}" for row in range(ROWS)], "Part": cycle("training", "test")}
    draft = harmonise({"age": NUMBER}, table, patient="patient", split="part")
    assert draft.marked == {"patient": {"from": "MRN"}}
    parsed = draft.accept()
    assert parsed.ids.tolist() == table["MRN"]
    assert parsed.parts.tolist() == cycle(0, 2)


def test_an_undecided_entry_does_not_fall_back_on_the_studys_default(harmonise):
    changes = {"source.columns.sex": {"from": "gender", "map": {"1": "m", "2": "f"}}}
    draft = harmonise({"sex": category("f", "m", synonyms=["gender"])}, {"gender": cycle(1, 2)}, changes)
    assert tomllib.loads(draft.text)["columns"]["sex"] == {"from": "UNDECIDED"}


def test_identifiers_and_free_text_are_never_repeated(harmonise):
    columns = {"sex": category("f", "m"), "history": category("no", "yes"), "record": NUMBER | {"range": [0, 10]}}
    table = {
        "patient": [f"Secret{row}" for row in range(ROWS)],
        "sex": ["Mrs Secret", "Fay", *cycle("f", "m")[2:]],
        "history": [f"no pain, says Secret {row}" for row in range(ROWS)],
        "record": 7_654_001 + np.arange(ROWS),
        "name": cycle("Secret", "Secrets"),
    }
    draft = harmonise(columns, table, patient="patient")
    assert set(draft.marked) == set(columns)
    assert not re.search(r"Secret|Fay|765|7\.[67]e", draft.text + " ".join(draft.remarks))


def test_a_file_with_no_header_is_refused_without_quoting_it(tmp_path):
    (tmp_path / "ours.csv").write_text("Secret,61,male,yes\nOther,70,female,no\n")
    with pytest.raises(StudyError, match="header row") as raised:
        draft_source(study_of(tmp_path, {"age": NUMBER}), tmp_path / "ours.csv", tmp_path / "source.toml")
    assert "Secret" not in str(raised.value)


def test_the_draft_reads_a_regional_file_as_it_was_read(tmp_path):
    table = pd.DataFrame({"Größe": spread(1.5, 2), "outcome": cycle("nein", "ja")})
    table.to_csv(tmp_path / "ours.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    study = study_of(tmp_path, {"height": NUMBER | {"synonyms": ["Größe"]}})
    parsed = drafted(study, tmp_path / "ours.csv", tmp_path / "source.toml", encoding="cp1252").read()
    assert parsed.features[:, 0].tolist() == table["Größe"].tolist()
    assert parsed.labels.tolist() == cycle(0, 1)


@pytest.mark.slow
def test_the_command_writes_once_without_torch(tmp_path):
    write_study(tmp_path)
    patients().drop(columns="dose").to_csv(tmp_path / "ours.csv", index=False)
    arguments = ["harmonise", "study.toml", "ours.csv", "--out", "site/source.toml"]
    command = [sys.executable, "-X", "importtime", "-m", "fedstudy", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    assert "3 of the study's 4 features" in done.stdout
    assert "DECIDE dose" in done.stdout
    text = (tmp_path / "site/source.toml").read_text()
    assert tomllib.loads(text)["path"] == "../ours.csv"

    again = fedstudy(*arguments, "--set", "name=Other", cwd=tmp_path)
    assert again.returncode == 2
    assert "exists already" in again.stderr
    assert (tmp_path / "site/source.toml").read_text() == text


BREAST = {
    "age": NUMBER | {"range": [18, 110], "unit": "years"},
    "menopause": category("pre", "post", synonyms=["menopausal status"]),
    "size": category("<=20", "20-50", ">50", synonyms=["tumour size"]),
    "grade": category("1-2", "3"),
    "nodes": NUMBER,
    "progesterone": NUMBER | {"synonyms": ["pgr"]},
    "oestrogen": NUMBER | {"synonyms": ["er"]},
    "hormone_therapy": category("no", "yes"),
}


@pytest.mark.parametrize(
    ("file", "label", "settled", "origins"),
    [
        ("gbsg2", "cens", "age menopause", "age menostat tsize tgrade pnodes progrec estrec horTh"),
        (
            "rotterdam",
            "recur",
            "age size grade nodes progesterone oestrogen",
            "age meno size grade nodes pgr er hormon",
        ),
    ],
)
def test_two_breast_cancer_cohorts(tmp_path, real_data, file, label, settled, origins):
    data = real_data / "breast_cohorts" / f"{file}.csv"
    draft = drafted(study_of(tmp_path, BREAST, label="recurrence"), data, tmp_path / "source.toml")
    assert list(draft.settled) == settled.split()
    assert f'"{label}"' in draft.text.split("DECIDE recurrence")[1].split("If left")[0]
    decided = f'{{ from = "{label}", map = {{ 0 = "no", 1 = "yes" }} }}'
    draft.text = draft.text.replace('{ from = "?" }', decided)
    parsed, table = draft.accept(), pd.read_csv(data)

    expected = table[origins.split()].set_axis(list(BREAST), axis=1)
    if file == "gbsg2":
        expected["size"] = pd.cut(expected["size"], [0, 20, 50, np.inf], labels=False)
        expected["menopause"] = expected["menopause"] == "Post"
        expected["hormone_therapy"] = expected["hormone_therapy"] == "yes"
    else:
        expected["size"] = expected["size"].map({"<=20": 0, "20-50": 1, ">50": 2})
    expected["grade"] = expected["grade"].isin(["III", 3])
    np.testing.assert_array_equal(parsed.features, expected.to_numpy(float))
    np.testing.assert_array_equal(parsed.labels, table[label])
