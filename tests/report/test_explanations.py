"""The page of `fedstudy explain`, against its CSV file and `fedstudy predict`."""

import numpy as np
import pandas as pd
from report.reading import cells, headline, parse, plus, with_class, words
from scipy.special import expit
from studies import patients, train, write_study
from typer.testing import CliRunner

from fedstudy import load_model
from fedstudy.cli.main import app
from fedstudy.report.explanations import MOST_COLUMNS, MOST_RECORDS


def test_each_record_has_its_risk_and_what_moved_it(tmp_path):
    table = patients().rename(columns={"age": "<b>age"})
    table["patient"] = "<i>" + table["patient"]
    extra = [f"x{at}" for at in range(12)]
    table[extra] = np.random.default_rng(1).normal(size=(len(table), len(extra))).round(2)
    study = write_study(
        tmp_path,
        table,
        data={"columns": {name: {"type": "number"} for name in ["<b>age", *extra]}},
        model={"type": "logistic", "hidden": None},
        methods={"exact": {}},
        evaluation={"repeats": 1},
    )
    model, data = train(study).folder / "models/main/exact", tmp_path / "data.csv"
    done = CliRunner().invoke(app, ["explain", str(model), str(data), "--out", str(tmp_path / "why")])
    assert done.exit_code == 0, done.output
    page, found = parse(tmp_path / "why/explanations.html"), pd.read_csv(tmp_path / "why/explanations.csv")
    assert f"the first {MOST_RECORDS} of {len(table)} records" in words(page)
    assert page.find(".//b") is None and page.find(".//i") is None
    records, risks = with_class(page, "record"), np.asarray(load_model(model).predict_proba(data))[:, -1]
    assert len(records) == MOST_RECORDS
    for at, record in enumerate(records):
        own, shown = found[found["row"] == at + 1].set_index("feature"), cells(record.find(".//table"))
        assert words(record.find("h2")) == f"Row {at + 1}: {table['patient'][at]}"
        assert f"{risks[at]:.1%}" in headline(record) or not 0.001 < risks[at] < 0.999
        largest = own["contribution"].abs().nlargest(MOST_COLUMNS).index
        assert list(shown)[1:-2] == list(own["contribution"][largest].sort_values(ascending=False).index)
        assert shown[largest[0]]["Contribution"] == plus(own["contribution"][largest[0]])
        score = float(shown["This record’s score"]["Contribution"].replace("−", "-"))
        assert abs(expit(score) - risks[at]) < 0.001
