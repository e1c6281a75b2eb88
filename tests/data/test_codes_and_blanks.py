"""Leading zeros, blanks that may mean no, thousands, and the spellings of sites."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedstudy.data.cohort.simulate import Simulate, deal
from fedstudy.data.readers.reader import read_source, read_unlabelled
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.problems import StudyError


def schema(*levels):
    return Schema(
        label="y", classes=[0, 1], columns={"x": {"type": "category" if levels else "number", "levels": list(levels)}}
    )


@pytest.fixture
def read(tmp_path):
    def parsed(cells, levels=(), sites="a", rule=None, separator=",", keys=None, **more):
        table = pd.DataFrame({"x": cells, "site": sites, "y": np.resize([0, 1], len(cells)), **more})
        table.to_csv(tmp_path / "ward.csv", index=False, sep=separator)
        source = Source(path=str(tmp_path / "ward.csv"), columns=rule or {}, **keys or {})
        return read_source(schema(*levels), source, "site").parsed

    return parsed


def values(parsed):
    return [None if np.isnan(value) else value for value in parsed.features[:, 0]]


def test_declared_codes_keep_their_zeros(read):
    assert values(read(["0031", "031", "31.0", "0999"], ["031", "0031", "31", "999"])) == [1, 0, 2, 3]
    recoding = {"x": {"map": {"0031": "sepsis"}}}
    assert values(read(["0031", "031"], ["sepsis", "031"], rule=recoding)) == [0, 1]


def test_zeros_do_not_count_where_each_site_has_one_spelling(read):
    assert values(read(["1", "2", "01", "02"], [1, 2], sites=list("aabb"))) == [0, 1, 0, 1]


def test_two_spellings_at_one_site_are_told_apart_or_joined_by_the_user(read):
    with pytest.raises(StudyError, match=r"only in leading zeros.* in row 3"):
        read(["31", "031"], [31])
    with pytest.raises(StudyError, match="only in leading zeros"):
        read(["31", "031"], ["flu"], rule={"x": {"map": {"31": "flu"}}})
    assert values(read(["31", "031"], [31], rule={"x": {"map": {"031": 31}}})) == [0, 0]


def test_a_code_that_has_lost_its_zeros_is_refused(read):
    with pytest.raises(StudyError, match="only in leading zeros"):
        read(["31"], ["031", "0031"])
    with pytest.raises(StudyError, match="only in leading zeros"):
        read_unlabelled(schema("310", "0310"), Source(), pd.DataFrame({"x": [310]}))


@pytest.mark.parametrize(("yes", "levels"), [("1", [0, 1]), ("Yes", ["no", "yes"]), ("x", ["no", "x"]), ("1", [])])
def test_a_blank_beside_yes_must_be_explained(read, yes, levels):
    cells = [yes, "", ""] * 10
    with pytest.raises(StudyError, match='a blank may mean "no"'):
        read(cells, levels)
    assert values(read(cells, levels, rule={"x": {"blank": (levels or [0])[0]}})) == [1, 0, 0] * 10
    assert values(read(cells, levels, rule={"x": {"blank": ""}})) == [1, None, None] * 10


def test_one_site_that_leaves_no_blank_is_found(read):
    with pytest.raises(StudyError, match='a blank may mean "no"'):
        read(["1", "0", "0"] * 40 + ["1", "", ""] * 10, [0, 1], sites=["a"] * 120 + ["b"] * 30)


def test_ordinary_gaps_raise_no_question(read):
    assert values(read(["1", "0", "0", "", ""] * 20, [0, 1])).count(None) == 40
    assert values(read(["1", "NA", "NA"] * 20, [0, 1])).count(None) == 40


@pytest.mark.parametrize("separator", "|,")
def test_a_column_that_is_not_read_shows_the_decimal_comma(read, separator):
    with pytest.raises(StudyError, match="Set `decimal`"):
        read(["815", "2.310"], separator=separator, height="1,72")
    assert values(read(["815", "2.310"], separator=separator, height="1,72", keys={"decimal": ","})) == [815, 2310]


def test_three_decimals_among_hundreds_may_be_thousands(read):
    with pytest.raises(StudyError, match="Set `decimal`"):
        read(["815", "2.310", "640", "990"])


def test_a_site_that_is_named_only_once_a_block(read):
    sites = ["hill", *[""] * 9, "port", *[""] * 9]
    with pytest.raises(StudyError, match="names no site in 18 rows"):
        read(range(20), sites=sites)
    assert read(range(20), sites=sites, rule={"site": {"blank": ""}}).sites.tolist() == sites


def dealt(parsed, **keys):
    cohorts = deal(parsed, schema(), Simulate(by="site", **keys), 0, Path("ward.csv")).cohorts
    return {name: len(cohort.records) for name, cohort in cohorts.items()}


def test_punctuation_and_accents_make_no_new_site(read):
    sites = ["hill", "hill", "hill.", "St. Anne's", "St Annes", "St Annes", "Zürich", "Zürich", "Zurich", "1.2", "12"]
    assert dealt(read(range(11), sites=sites)) == {"hill": 3, "St Annes": 3, "Zürich": 3, "1.2": 1, "12": 1}


def test_a_mistyped_site_is_asked_about(read):
    parsed = read(range(21), sites=["harbour"] * 20 + ["harbuor"])
    with pytest.raises(StudyError, match='"harbuor" looks like a slip for "harbour"'):
        dealt(parsed)
    assert dealt(parsed, only=["harbour", "harbuor"]) == {"harbour": 20, "harbuor": 1}
    assert dealt(read(range(21), sites=["Site A"] * 20 + ["Site B"])) == {"Site A": 20, "Site B": 1}
