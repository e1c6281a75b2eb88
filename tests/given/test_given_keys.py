"""A given model that cannot be tested is refused, with the key and the remedy."""

import pytest
from published import COLUMN, FORMULA, HAZARDS, PRINTED, WITH_RISK, followed_with_risks, keys_for, with_risks
from studies import COLUMNS, train, write_study

import fedstudy
from fedstudy.problems import StudyError

TABLE = with_risks({"north": 60, "south": 60})


def formula(term, **keys):
    return FORMULA | {"coefficients": {term: 1.0}} | keys


def refuses(folder, table, arm, words, **changes):
    study = write_study(folder, table, **keys_for(table, {"it": arm}, **changes))
    with pytest.raises(StudyError, match=words):
        fedstudy.api.check(study)


@pytest.mark.parametrize(
    ("arm", "words"),
    [
        ({"type": "given"}, "does not say what the model is"),
        (COLUMN | FORMULA, "gives both column and coefficients"),
        (COLUMN | {"column": "rsk"}, 'Did you mean "risk"'),
        (COLUMN | {"column": "sex"}, "not a risk from 0 to 1"),
        (COLUMN | {"column": "age"}, "age.*outside"),
        (COLUMN | {"intercept": 1}, "does not go with column"),
        (COLUMN | {"horizon": 3}, "only for .*survival"),
        (COLUMN | {"by_site": True}, "Nothing is updated"),
        (COLUMN | {"update": "slop"}, "slope"),
        (COLUMN | {"model": {"type": "mlp"}}, "brings its own"),
        (HAZARDS, "no risk without its intercept"),
        (FORMULA | {"intercept": float("nan")}, "methods.it.intercept"),
        (FORMULA | {"coefficients": {"age": float("inf")}}, "methods.it.coefficients"),
        (FORMULA | {"coefficients": {"age": 1.0, "Age": 2.0}}, "same term"),
        (FORMULA | {"coefficients": {"age * sex=m": 1.0, "sex=m*age": 2.0}}, "same term"),
        (formula("agee"), 'Did you mean "age"'),
        (formula("sex"), 'Write "sex=f" or "sex=m"'),
        (formula("sex=x"), 'Write "sex=f" or "sex=m"'),
        (formula("age=3"), "is a number, so it has no levels"),
        (formula("age *"), "no term of"),
        (formula("outcome"), "no term of"),
        (formula("log(age)"), "needs values above 0"),
        (formula("age'"), "needs 3 knots"),
        (formula("age", knots={"age": [40, 60, 70]}), "No term is a piece of"),
        (formula("age", fill={"dose": 3}), "a column of the formula"),
        (formula("age", fill={"age": "old"}), "not a value of age"),
        (formula("sex=m", fill={"sex": "x"}), "not a value of sex"),
        ({"type": "given", "saved": "nowhere"}, "holds no model that can be read"),
    ],
)
def test_for_classes(tmp_path, arm, words):
    refuses(tmp_path, TABLE, arm, words)


@pytest.mark.parametrize(
    ("arm", "words"),
    [
        (COLUMN | {"horizon": 5}, "one of the study's horizons"),
        (HAZARDS | {"baseline_survival": {"5": 0.9}}, "None of these times"),
        (HAZARDS | {"baseline_survival": {"soon": 0.9}}, "not times"),
        (HAZARDS | {"baseline_survival": {"6": 0.8, "12": 0.9}}, "must fall"),
        (PRINTED | {"baseline_survival": {"12": 90}}, "baseline_survival"),
    ],
)
def test_for_survival(tmp_path, arm, words):
    refuses(tmp_path, followed_with_risks({"north": 60, "south": 60}), arm, words)


def test_for_other_studies(tmp_path):
    refuses(tmp_path, TABLE, COLUMN, "two classes, or for survival", data={"classes": ["no", "mild", "yes"]})
    refuses(tmp_path, TABLE, COLUMN, "no arm trains", evaluation={"threshold": "youden"})
    refuses(tmp_path, TABLE, COLUMN | {"update": "slope"}, "evaluation.test", evaluation={"test": 1.0})
    refuses(tmp_path, TABLE.assign(risk=TABLE["risk"] * 100), COLUMN, "risk.*outside")


def test_for_a_saved_model_of_other_data(tmp_path):
    first = train(write_study(tmp_path / "a", TABLE, **keys_for(TABLE, {"exact": {}}, data={"columns": COLUMNS})))
    saved = first.folder / "models/main/exact"
    arm, flipped = {"type": "given", "saved": str(saved)}, {"type": "category", "levels": ["m", "f"]}
    refuses(tmp_path, TABLE, arm, 'needs the column "dose", too', data={"columns": {"age": COLUMNS["age"]}})
    refuses(tmp_path, TABLE, arm, '"sex", as it knew it', data={"columns": WITH_RISK | {"sex": flipped}})
    refuses(tmp_path, TABLE, arm, "in that order", data={"classes": ["yes", "no"]})
    refuses(tmp_path, TABLE, arm | {"update": "refit"}, "Only a formula")
    (saved / "weights.safetensors").write_bytes(b"damaged")
    refuses(tmp_path, TABLE, arm, "damaged or incomplete")
