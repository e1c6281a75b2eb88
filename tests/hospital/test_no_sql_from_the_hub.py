"""What a hub cannot make a site do: open a database, or run a query, that the site's staff did not write."""

import pytest
import sqlalchemy as sql
from databases import refusal, sqlite
from hospitals import Hospitals
from studies import patients

from fedstudy.data.schema import Schema
from fedstudy.hospital.consent.review import review
from fedstudy.study.loading.load import load_study
from fedstudy.study.loading.source_file import load_source


@pytest.fixture
def opened():
    """Notes every connection to any database."""
    connections = []

    def note(connection):
        connections.append(connection)

    sql.event.listen(sql.Engine, "engine_connect", note)
    yield connections
    sql.event.remove(sql.Engine, "engine_connect", note)


@pytest.mark.parametrize(
    "planted",
    [
        '[source]\nurl = "sqlite:///records.db"\nquery = "SELECT * FROM cohort"',
        '[sites.west.tables.labs]\nurl = "sqlite:///records.db"\nquery = "SELECT * FROM cohort"\ndate = "taken"\n'
        'value = "dose"\ncolumns = { dose = { take = "last", look_back = 9 } }',
        '[variants.other]\n"sites.west" = { url = "sqlite:///records.db", query = "SELECT * FROM cohort" }',
    ],
)
def test_a_study_with_sql_is_refused_whichever_source_file_is_given(tmp_path, opened, planted):
    sites = Hospitals(tmp_path)
    sqlite(tmp_path / "records.db", cohort=patients())
    assert opened.pop()
    sites.study.write_text(f"{sites.study.read_text()}\n{planted}\n")
    for source in (sites.study, tmp_path / "west.toml"):
        assert "hold no SQL" in refusal(review, sites.kits["west"], "west", sites.study, [], source, None)
    if "variants" not in planted:
        schema = load_study(sites.study).variants[0].schema
        assert "This is a study file" in refusal(load_source, sites.study, schema, "west")
    assert not opened


def test_a_study_cannot_pass_for_a_source_file(tmp_path, opened):
    sites = Hospitals(tmp_path)
    schema = load_study(sites.study).variants[0].schema
    sites.study.write_text(f'url = "sqlite:///records.db"\nquery = "SELECT 1"\n{sites.study.read_text()}')
    assert "url: This key is unknown" in refusal(sites.review, "west")
    assert "data: This key is unknown" in refusal(load_source, sites.study, schema, "west")
    assert not opened


@pytest.mark.parametrize(
    "keys",
    [
        {"index": {"domain": "drug", "concepts": ["1) OR (1 = 1"]}},
        {"index": {"domain": "person; --", "concepts": [1]}},
        {"look_back": "1 OR 1"},
        {"columns": {"x": {"domain": "measurement", "concepts": [1], "take": "last", "units": {"1 OR 1": 1}}}},
    ],
)
def test_an_omop_definition_holds_only_numbers_and_fixed_words(keys):
    omop = {"index": {"domain": "drug", "concepts": [1]}, "outcome": {"domain": "death", "within": 9}}
    data = {"label": "y", "classes": [0, 1], "columns": {"x": {"type": "number"}}}
    assert Schema.model_validate(data | {"omop": omop}).omop
    with pytest.raises(ValueError, match="omop"):
        Schema.model_validate(data | {"omop": omop | keys})
