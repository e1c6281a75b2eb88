"""The Newton loop and the design know nothing of classes: a Poisson likelihood on them equals statsmodels."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from consortium import Consortium
from studies import patients, write_study

from fedstudy.arrays import pick
from fedstudy.models.regression.design_matrix import Design
from fedstudy.models.regression.newton import Derivatives, Newton, Point
from fedstudy.models.summed import SummedModel

CLASSES = ["a", "b", "c"]
NAMES = {"intercept": "Intercept", "sex=m": "sex[T.m]", "stage=II": "stage[T.II]", "stage=III": "stage[T.III]"}


class Poisson(SummedModel):
    """Takes a class's place, times `each`, for a count."""

    type: str = "poisson"
    each: int = 1

    sums_from = ("used", "site_shares", "parameters", "passes", "clustered")

    def start(self, pipeline, preprocessing, sites):
        design = Design.for_inputs(pipeline)
        return design.arrays() | Newton.start(1, design.is_slope, 0).arrays()

    def summarise(self, state, rows):
        point, columns = Point.of(state), Design.of(state).matrix(rows.features, rows.sites)
        logs, counts = columns @ point.parameters.T, rows.labels[:, None] * self.each
        means = np.exp(logs)
        return point.derivatives(
            columns, rows, (means - counts * logs).sum(), counts - means, means[..., None]
        ).arrays()

    def update(self, state, sums):
        return state | Newton.of(state).after(Derivatives.of(sums)).arrays()

    def outputs(self, states, features):
        raise NotImplementedError


def fitted(folder, table, each=1):
    changes = {"model": {"type": "logistic", "hidden": None}, "evaluation": {"test": 0, "repeats": 1}}
    study = write_study(folder, table, data={"classes": CLASSES}, methods={"exact": {}}, **changes)
    sites = Consortium(study, Poisson(each=each))
    predictor = sites.predictors("exact")["shared"]
    state = pick(predictor.weights, 0)
    terms = Design.of(state).terms(sites.run("exact").pipeline, pick(predictor.preprocessing, 0), {})
    return Newton.of(state), terms, np.array([term.contrast for term in terms])


# With 8 events a class, the first step from 0 goes far too far.
@pytest.mark.parametrize(("records", "each"), [(1, 1), (1, 8), (4, 1)])
def test_a_poisson_regression_across_sites_equals_statsmodels(tmp_path, records, each):
    table = patients(classes=CLASSES, gaps=0).assign(patient=np.arange(260) // records)
    fit, terms, contrasts = fitted(tmp_path, table, each)
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": table["patient"]}} if records > 1 else {}
    table["count"] = table["outcome"].map(CLASSES.index) * each
    reference = smf.poisson("count ~ age + dose + sex + stage", table).fit(disp=0, **robust)
    theirs = [NAMES.get(term.name, term.name) for term in terms]
    np.testing.assert_allclose(contrasts @ fit.parameters.ravel(), reference.params[theirs], rtol=1e-6)
    np.testing.assert_allclose(fit.std_errors(contrasts), reference.bse[theirs], rtol=1e-6)
    assert [term.column for term in terms] == ["", "age", "dose", "sex", "stage", "stage"]


def test_a_level_with_no_event_has_no_finite_rate(tmp_path):
    table = patients(classes=CLASSES, gaps=0)
    table.loc[table["stage"] == "II", "outcome"] = "a"
    fit, terms, contrasts = fitted(tmp_path, table)
    assert [terms[at].name for at in np.flatnonzero(fit.is_infinite(contrasts))] == ["stage=II"]
