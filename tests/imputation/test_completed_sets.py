"""What the chains impute, judged against the values that were taken away."""

import numpy as np
import pytest
from gaps import COLUMNS, Imputed, whole, with_gaps
from scipy.special import expit

LARGE = {"north": 700, "south": 600, "west": 500}


def test_recorded_values_stay_and_imputed_ones_differ_within_the_range_and_the_levels(tmp_path):
    table = with_gaps(whole().assign(marker=lambda own: own["marker"].clip(-1, 2)))
    columns = COLUMNS | {"marker": {"type": "number", "range": [-1, 2]}}
    sets = Imputed(tmp_path, table, data={"columns": columns}).sets()
    assert sets["set"].nunique() == 5 and not sets.isna().any().any()
    assert (sets["marker"].min(), sets["marker"].max()) == (-1, 2) and set(sets["stage"]) == {0, 1, 2}
    for name in ("marker", "smoker", "stage"):
        recorded, lacked = (sets[sets[f"lacked_{name}"] == own].groupby(["hospital", "row"]) for own in (False, True))
        assert len(recorded) == table[name].count() and (recorded[name].nunique() == 1).all()
        assert (lacked[name].nunique() > 1).mean() > 0.7
    np.testing.assert_allclose(
        np.sort(sets.query("set == 0 and not lacked_marker")["marker"]), np.sort(table["marker"].dropna())
    )


def test_imputed_values_have_the_spread_and_the_associations_of_those_that_were_lost_at_each_site(tmp_path):
    full = whole(LARGE, apart=1.5)
    table = with_gaps(full, share=0.4)
    imputed = Imputed(tmp_path, table).sets().query("lacked_marker")
    lost = full[table["marker"].isna()].assign(label=lambda own: 1 * (own["outcome"] == "yes"))
    for by in ("hospital", "label"):
        figures = [own.groupby(by)["marker"].agg(["mean", "std"]) for own in (imputed, lost)]
        np.testing.assert_allclose(*figures, atol=0.2)
        assert np.ptp(figures[1]["mean"]) > 1.5
    assert imputed["marker"].corr(imputed["age"]) == pytest.approx(lost["marker"].corr(lost["age"]), abs=0.07)


def test_each_chain_draws_its_parameters_from_their_posterior(tmp_path):
    """With 60 recorded values, doubt about the model far exceeds the noise in a mean of 1,740 imputed ones."""
    table = whole(LARGE, apart=0)
    table["marker"] = table["marker"].where(table.index % 30 == 0)
    sets = Imputed(tmp_path, table, preprocess={"imputations": 40}).sets().query("lacked_marker")
    sd = sets["marker"].std()
    assert 0.7 < sets.groupby("set")["marker"].mean().std() / (0.8 * sd / np.sqrt(60)) < 1.5


def test_a_column_that_one_site_never_recorded_is_imputed_there_with_doubt_about_the_sites_mean(tmp_path):
    table = whole(LARGE | {"east": 400}, apart=1)
    table.loc[table["hospital"] == "east", ["marker", "smoker"]] = np.nan
    east = Imputed(tmp_path, table, preprocess={"imputations": 20}).sets().query("hospital == 'east'")
    within = east["marker"] - east.groupby("set")["marker"].transform("mean")
    assert within.corr(east["age"]) == pytest.approx(0.5, abs=0.1) and within.corr(east["label"]) > 0.3
    assert east.groupby("set")["marker"].mean().std() > 0.4 and 0.2 < east["smoker"].mean() < 0.8


def test_a_patients_rows_share_what_never_changes_and_resemble_one_another_in_what_does(tmp_path):
    rng, table = np.random.default_rng(0), whole()
    table = table.loc[table.index.repeat(3)].reset_index(drop=True)
    table["marker"] += rng.normal(0, 0.4, len(table))
    table["smoker"] = table["smoker"].mask((table["patient"] % 4 == 0) | (rng.random(len(table)) < 0.2))
    table["marker"] = table["marker"].mask((table["patient"] % 5 == 0) | (table.index % 15 == 4))
    sets = Imputed(tmp_path, table).sets()
    patients = sets.groupby(["set", "hospital", "patient"])
    assert (patients["smoker"].nunique() == 1).all()
    assert (sets.groupby(["hospital", "patient"])["smoker"].nunique() > 1).sum() > 100
    lacked = patients["lacked_marker"].sum()
    for count in (1, 3):
        assert np.sqrt(patients["marker"].var()[lacked == count].mean()) == pytest.approx(0.4, abs=0.1)


def test_an_interaction_keeps_its_size_though_its_product_is_derived_afterwards(tmp_path):
    rng, full = np.random.default_rng(0), whole({name: 2 * size for name, size in LARGE.items()})
    risk = expit(np.where(full["smoker"] == "yes", 0.8, -0.8) * full["marker"])
    full["outcome"] = np.where(rng.random(len(full)) < risk, "yes", "no")
    model, found = {"interactions": [["marker", "smoker"]], "splines": ["age"]}, []
    for name, table in {"whole": full, "gaps": with_gaps(full, ["marker"], 0.45)}.items():
        fit = Imputed(tmp_path / name, table, model=model).estimates()
        found += [value for one, value in zip(fit.estimands, fit.values, strict=True) if "*" in one.name]
    # Without the outcome's product with the partner, about half of it would be lost.
    assert len(found) == 2 and found[1] == pytest.approx(found[0], rel=0.15)


def test_a_large_site_is_dealt_into_blocks_of_whole_patients(tmp_path, monkeypatch):
    monkeypatch.setattr("fedstudy.preprocess.imputation.site_block._NUMBERS_AT_ONCE", 1)
    full = whole({"north": 2500, "south": 100, "west": 100})
    table = with_gaps(full, ["marker"])
    imputed = Imputed(tmp_path, table, preprocess={"imputations": 2}).sets().query("lacked_marker")
    lost = full[table["marker"].isna()]
    assert len(imputed) == 2 * len(lost) and imputed["marker"].corr(imputed["age"]) > 0.4
    assert imputed["marker"].mean() == pytest.approx(lost["marker"].mean(), abs=0.1)


class TestFallingBack:
    @staticmethod
    def lacking(column, count):
        table = whole()
        table.loc[table.index[7::13][:count], column] = np.nan
        return table

    def test_under_min_count_gaps_take_the_median_as_the_default_does(self, tmp_path):
        methods = {"exact": {}, "median": {"type": "exact", "preprocess": {"impute": "median"}}}
        study = Imputed(tmp_path, self.lacking("marker", 3), methods=methods)
        np.testing.assert_allclose(study.estimates().covariance, study.estimates("median").covariance, rtol=1e-7)
        assert "under 5 training patients lack marker" in study.remarks() and "3" not in study.remarks()

    def test_a_few_more_get_one_draw_for_every_set(self, tmp_path):
        study = Imputed(tmp_path, self.lacking("marker", 8))
        sets = study.sets()
        assert sets["set"].nunique() == 1 and sets.query("lacked_marker")["marker"].nunique() == 8
        assert "every set has the same imputed values" in study.remarks() and "8" not in study.remarks()

    def test_a_patient_whose_level_is_rare_among_those_with_a_gap_keeps_one_draw(self, tmp_path):
        table = whole()
        lacking = table.query("stage != 'III'").index[::8].append(table.query("stage == 'III'").index[:2])
        study = Imputed(tmp_path, table.assign(marker=table["marker"].drop(lacking)))
        draws = study.sets().query("lacked_marker").groupby(["stage", "hospital", "row"])["marker"].nunique()
        assert draws[2].tolist() == [1, 1] and set(draws[[0, 1]]) == {5}
        assert "rare among those who lack marker" in study.remarks()

    @pytest.mark.parametrize("gaps", [12, 25, 45])
    def test_no_two_sets_differ_by_a_few_patients_of_a_level_nor_one_from_the_commonest(self, tmp_path, gaps):
        sets = Imputed(tmp_path, self.lacking("stage", gaps), preprocess={"imputations": 10}).sets()
        levels = sets.query("lacked_stage").pivot(index=["hospital", "row"], columns="set", values="stage")
        levels["median"] = 1.0
        for level in range(3):
            has = (levels == level).to_numpy()
            assert not np.isin((has[:, :, None] != has[:, None]).sum(axis=0), range(1, 5)).any()
        assert (levels.nunique(axis=1) > 2).any() == (gaps == 45)

    def test_a_rare_level_is_never_imputed(self, tmp_path):
        table = with_gaps(whole(), ["stage"])
        table.loc[table["stage"].dropna().index[::50], "stage"] = "IV"
        columns = COLUMNS | {"stage": COLUMNS["stage"] | {"levels": ["I", "II", "III", "IV"]}}
        study = Imputed(tmp_path, table, data={"columns": columns})
        assert set(study.sets().query("lacked_stage")["stage"]) == {0, 1, 2}
        assert 'too few patients would be imputed as "IV" of stage' in study.remarks()

    @pytest.mark.parametrize(("each", "words"), [(2, "for an imputation model"), (6, "to hold the outcome and every")])
    def test_a_column_that_few_patients_have_gets_a_smaller_model_or_none(self, tmp_path, each, words):
        table = whole()
        table["marker"] = table.groupby("outcome").head(each)["marker"]
        study = Imputed(tmp_path, table, privacy={"min_count": 2})
        assert words in study.remarks() and study.estimates().std_errors[1] > 0

    def test_sites_that_can_be_seen_keep_the_rules_alone(self, tmp_path):
        table = whole({"north": 400, "west": 200})
        table.loc[[*range(0, 400, 4), 410, 420], "marker"] = np.nan
        study = Imputed(tmp_path, table)
        sets = study.sets()
        draws = sets.groupby(["hospital", "row"])["marker"].nunique()
        assert (draws["north"] == 5).sum() == 100 and (draws["west"] == 1).all()
        assert sets.query("hospital == 'west' and set == 0")["marker"].duplicated().sum() == 1
        assert "where under 5 of its training patients lack a column" in study.remarks()
