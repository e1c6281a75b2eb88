"""A hospital's console, used without JavaScript."""

import sqlite3
import tomllib
from contextlib import closing
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
import tomlkit
from console.visiting import Visitor, serving
from hospitals import write_sites
from studies import COLUMNS, patients

from fedstudy import load_study
from fedstudy.console.site.site_pages import site_side
from fedstudy.data.readers.reader import read_source
from fedstudy.hospital.consent.approval import approvals
from fedstudy.hospital.consent.approval_text import disclosure
from fedstudy.hospital.consent.review import review
from fedstudy.hospital.log import audit
from fedstudy.hospital.policy import Policy, read_policy
from fedstudy.hospital.post import inbox
from fedstudy.hospital.post.letters import Proposed
from fedstudy.hospital.post.presence import announced
from fedstudy.study.shared_document import shared
from fedstudy.transport import Kit, certificates

EXACT = {"model": {"type": "logistic", "hidden": None}, "training": None, "methods": {"exact": {}}}
TABLE = patients({"north": 120}, gaps=0)
CONTINUE, APPROVE = "Save and continue", "Approve this study"


class Site(Visitor):
    def __init__(self, link, folder):
        super().__init__(link)
        self.folder, self.kit = folder, folder / "kit"

    def propose(self, note="", **changes):
        self.study = load_study(write_sites(self.folder / "hub", **EXACT | {"evaluation": {"repeats": 1}} | changes))
        text, self.at = tomlkit.dumps(shared(self.study.document)), f"proposals/{self.study.digest()[:16]}"
        inbox.receive(self.kit, Proposed(study=self.study.digest(), title=self.study.name, note=note, text=text))
        inbox.keep_open(self.kit, [self.study.digest()])
        return self.get(self.at)

    def upload(self, table=TABLE, name="ward.csv"):
        files = {"new-path": (name, table.to_csv(index=False))}
        return self.press(self.get(f"{self.at}/data"), "Continue", files=files)

    def reviewing(self, **changes):
        self.propose(**changes)
        return self.press(self.upload(), CONTINUE)

    @property
    def source(self):
        return self.kit / "sources" / self.study.digest()[:16] / "source.toml"

    def features(self):
        """The predictors as the approved source reads them."""
        return read_source(self.study.variants[0].schema, list(approvals(self.kit))[-1].source).parsed.features


@pytest.fixture
def site(tmp_path, monkeypatch):
    Kit(folder=tmp_path / "kit", host="localhost", port=8002, site="north").save()
    # Making certificates takes seconds. The browser's test has real ones.
    monkeypatch.setattr(certificates.HubName, "of", lambda kit: None)
    with serving(site_side(tmp_path / "kit")) as link:
        yield Site(link, tmp_path)


def test_what_is_approved_is_what_the_command_would_show(site):
    page = site.reviewing()
    (proposal,) = inbox.proposals(site.kit)
    points = [
        one for own in disclosure(review(site.kit, "north", proposal, [], site.source, None)).values() for one in own
    ]
    assert len(points) > 20 and [one for one in points if " ".join(one.replace("`", "").split()) not in page.text] == []
    assert "Your nameIt is empty" in site.press(page, APPROVE).text and not list(approvals(site.kit))

    assert "The hub can now run" in site.press(page, APPROVE, {"by": "Dr Okafor"}).text
    (approval,) = approvals(site.kit)
    assert (approval.study, approval.expires, approval.predictions) == (site.study.digest(), None, False)
    assert approval.by.startswith("Dr Okafor (login ") and "The audit log is whole: 2 entries" in site.get("left").text

    site.press(site.get("approvals"), "Withdraw the approval", {"by": "Dr Lind"})
    assert inbox.standing(site.kit, approval.study).state == "withdrawn"
    assert list(audit.entries(site.kit))[-1].by.startswith("Dr Lind")


def test_terms_that_were_not_in_the_text_are_shown_before_they_are_approved(site):
    last = date.today() + timedelta(days=30)
    again = site.press(site.reviewing(), APPROVE, {"by": "A", "expires": str(last), "predictions": "yes"})
    assert not list(approvals(site.kit)) and again.tags.count("mark") == 2 and f"to the end of {last}" in again.text
    site.press(again, APPROVE)
    assert [(one.expires, one.predictions) for one in approvals(site.kit)] == [(last, True)]


@pytest.mark.parametrize("change", ["policy", "source", "data", "retraction"])
def test_nothing_is_approved_that_changed_after_it_was_shown(site, change):
    page = site.reviewing()
    if change == "policy":
        (site.kit / "policy.toml").write_text("min_rows = 3")
    elif change == "source":
        site.source.write_text(site.source.read_text() + "dose = { multiply = 2 }\n")
    elif change == "data":
        TABLE[:-20].to_csv(site.kit / "data/ward.csv", index=False)
    else:
        inbox.keep_open(site.kit, [])
    words = "revised or retracted" if change == "retraction" else "Not approved yet"
    assert words in site.press(page, APPROVE, {"by": "A"}).text and not list(approvals(site.kit))


@pytest.mark.slow
def test_codes_are_matched_in_a_form_and_no_doubt_passes_unconfirmed(site):
    own = TABLE.assign(sex=TABLE["sex"].map({"m": 1, "f": 2}), gift=TABLE["dose"] * 1000).drop(columns="dose")
    own.loc[0, "stage"] = "see Mrs Hale"
    site.propose()
    page = site.upload(own)
    assert "3 columns need your decision: dose, sex, stage." in page.text
    assert "Hale" not in page.answer.text and "P000" not in page.answer.text

    # Neither the form as it stands, nor skipping it, nor its text as it stands, reaches an approval.
    page = site.press(page, CONTINUE)
    assert "3 columns need" in page.text and "3 columns need" in site.get(f"{site.at}/approve").text
    assert "3 columns need" in site.press(site.get(f"{site.at}/source"), CONTINUE).text

    # The study's columns are outcome, patient, age, dose, sex and stage. The draft pairs 1 with f, which is wrong.
    page = site.press(
        page, CONTINUE, {"from-3": "=gift", "means-4": ["=m", "=f"], "checked-4": "yes", "checked-5": "yes"}
    )
    assert page.value("from-3") == "=gift" and APPROVE not in page.buttons
    page = site.press(page, CONTINUE, {"multiply-3": "0,001", "checked-3": "yes"})
    assert "“0,001” is not a number" in page.text
    page = site.press(page, CONTINUE, {"multiply-3": "0.001", "checked-3": "yes"})
    site.press(page, APPROVE, {"by": "A"})
    expected = np.column_stack([TABLE["age"], TABLE["dose"], TABLE["sex"] == "m", TABLE["stage"].str.len() - 1]) * 1.0
    expected[0, 3] = np.nan
    np.testing.assert_allclose(site.features(), expected)

    # The next version drops a column and changes a unit. Only that one is asked about.
    columns = {name: COLUMNS[name] for name in ("sex", "age")} | {"dose": {"type": "number", "unit": "g"}}
    site.propose(data={"columns": columns})
    page = site.get(f"{site.at}/columns")
    assert "1 column needs your decision: dose." in page.text
    site.press(site.press(page, CONTINUE, {"multiply-4": "1e-6", "checked-4": "yes"}), APPROVE, {"by": "A"})
    np.testing.assert_allclose(site.features(), expected[:, [2, 0, 1]] * [1, 1, 0.001])


@pytest.mark.slow
def test_bands_blanks_and_gaps_are_asked_for(site):
    columns = {"age": {"type": "category", "levels": ["young", "old"]}, "sex": COLUMNS["sex"]}
    site.propose(data={"columns": columns | {"smoker": {"type": "category", "levels": ["no", "yes"]}}})
    smokes, unknown = TABLE["dose"] > 6, TABLE.index < 10
    page = site.upload(TABLE.assign(smoker=np.where(smokes, "yes", ""), sex=TABLE["sex"].mask(unknown, "x")))
    ticks = {f"checked-{at}": "yes" for at in (2, 3, 4)}
    page = site.press(page, CONTINUE, ticks)
    assert "3 columns need" in page.text
    page = site.press(page, CONTINUE, ticks | {"cuts-2": "60", "means-3": ["=f", "=m", "gap"], "blank-4": "=no"})
    site.press(page, APPROVE, {"by": "A"})
    expected = np.column_stack([TABLE["age"] > 60, np.where(unknown, np.nan, TABLE["sex"] == "m"), smokes])
    np.testing.assert_array_equal(site.features(), expected)


@pytest.mark.slow
def test_the_form_keeps_what_it_does_not_show(site):
    site.reviewing()
    text = f"# Ask Pat.\nsalt = 'ours'\n{site.source.read_text()}age = {{ map = {{ ninety = 90 }} }}\n"
    wrong = site.press(site.get(f"{site.at}/source"), CONTINUE, {"text": f"{text}agee = {{}}"})
    assert 'Did you mean "age"?' in wrong.text and wrong.value("text").endswith("agee = {}")
    stale = site.get(f"{site.at}/columns")
    site.press(wrong, CONTINUE, {"text": text})
    assert "changed while this page was open" in site.press(stale, CONTINUE).text
    for unclear in ("999, 888", "999,888", "999 888"):
        page = site.press(site.get(f"{site.at}/columns"), CONTINUE, {"missing-2": unclear})
        assert "could be one code or several" in page.text
    site.press(page, CONTINUE, {"missing-2": "999; n.k.", "checked-2": "yes"})
    kept = tomllib.loads(site.source.read_text())
    assert kept["columns"] == {"age": {"map": {"ninety": 90}, "missing": ["999", "n.k."]}}
    assert kept["salt"] == "ours" and "# Ask Pat." in site.source.read_text()


@pytest.mark.slow
def test_a_query_is_typed_as_text_and_its_columns_are_matched_in_the_form(site):
    with closing(sqlite3.connect(site.folder / "clinic.db")) as database:
        TABLE.assign(sex=TABLE["sex"].map({"f": 1, "m": 2})).to_sql("stays", database, index=False)
    site.propose()
    page, query = site.get(f"{site.at}/source"), "query = 'SELECT * FROM `stays`'"
    secret = site.press(page, CONTINUE, {"text": f"url = 'postgresql://a:hunter2@localhost/b'\n{query}"})
    assert secret.status == 422 and not site.source.exists()
    page = site.press(page, CONTINUE, {"text": f"url = 'sqlite:///{site.folder / 'clinic.db'}'\n{query}"})
    assert "1 column needs your decision: sex." in page.text
    page = site.press(page, CONTINUE, {"checked-4": "yes"})
    assert "Query: SELECT * FROM `stays`" in page.text
    site.press(page, APPROVE, {"by": "A"})
    np.testing.assert_array_equal(site.features()[:, 2], TABLE["sex"] == "m")


def test_opt_outs_of_an_approval_by_command_hold_for_the_next_version(site):
    site.propose()
    (site.folder / "hub/out.txt").write_text("P00001\nP00002\n")
    (source := site.folder / "hub/own.toml").write_text("path = 'north.csv'\nexclude = 'out.txt'")
    review(site.kit, "north", inbox.proposals(site.kit)[0], [], source, None).draft.give(site.kit)
    site.propose(seed=1)
    assert "118 records of 118 patients" in site.press(site.get(f"{site.at}/columns"), CONTINUE).text


def test_a_file_is_kept_in_the_data_folder_and_replaces_none(site):
    site.propose()
    for name in ("../../ward.csv", "..\\..\\ward.csv", "/tmp/ward.csv"):
        site.upload(name=name)
    assert sorted(path.name for path in (site.kit / "data").iterdir()) == ["ward-2.csv", "ward-3.csv", "ward.csv"]
    assert [path.parent.name for path in site.folder.rglob("ward*")] == ["data"] * 3
    page = site.press(site.get(f"{site.at}/data"), "Continue", {"path": str(site.folder / "hub/north.csv")})
    assert "does not offer this file" in page.text
    assert Path(tomllib.loads(site.source.read_text())["path"]).name == "ward-3.csv"


def test_the_hubs_text_stays_text(site):
    name, marked = "</title><script>alert(1)</script>", "<u>a\u202eb{{ 7 * 7 }}"
    columns = COLUMNS | {marked: {"type": "category", "levels": ['"><u>', "</select><u>"]}}
    pages = [site.propose(marked, name=name, about={"aim": marked}, data={"columns": columns}), site.get()]
    pages.append(site.press(pages[0], "Decline the study", {"reason": f"</textarea>{marked}", "by": marked}))
    assert inbox.standing(site.kit, site.study.digest()).reason == f"</textarea>{marked}"
    pages.append(site.upload())
    pages.append(site.press(pages[-1], CONTINUE, {"checked-6": "yes"}))
    site.press(pages[-1], APPROVE, {"by": marked})
    for page in (*pages, site.get("approvals"), site.get("left/log")):
        assert name in page.text and (page.tags.count("script"), page.tags.count("u")) == (1, 0)
        assert "\u202e" not in page.text and "a b49" not in page.text
    assert "<u>a b{{ 7 * 7 }}" in pages[0].text


def test_the_policy_stays_a_valid_file(site):
    file = site.kit / "policy.toml"
    file.write_text(f"{file.read_text()}\n# Agreed with our officer.\nmax_epsilon = 4\n")
    page, before = site.get("policy"), file.read_text()
    for wrong in ({"min_count": "0"}, {"min_rows": "ten"}, {"max_epsilon": "nan"}, {"allow_models": ""}):
        assert site.press(page, "Save the policy", wrong).status == 422 and file.read_text() == before
    site.press(page, "Save the policy", {"min_count": "11", "require_secure_sum": "true", "max_epsilon": ""})
    assert read_policy(site.kit) == Policy(min_count=11, require_secure_sum=True)
    assert "# Agreed with our officer." in file.read_text()
    assert "changed while this page was open" in site.press(page, "Save the policy").text
    assert read_policy(site.kit).min_count == 11


def test_a_changed_log_is_reported_and_errors_are_not_shown(site):
    assert "The site is not running" in site.propose().text
    with announced(site.kit) as announce:
        announce(False)
        assert "Waiting for the hub" in site.get().text
        announce(True)
        assert "Connected to the hub" in site.get().text
    assert "The site is not running" in site.get().text

    (log := site.kit / audit.LOG).write_text(log.read_text().replace("generated", "harmless"))
    assert "The audit log fails verification" in site.get("left").text
    inbox.proposals(site.kit)[0].file(site.kit).unlink()
    page = site.get(site.at)
    assert page.status == 500 and "FileNotFoundError" in (site.kit / "errors.log").read_text()
    assert "FileNotFoundError" not in page.text
    for path in ("errors.log", "results/a/b/..%2F..%2Ferrors.log", "proposals/%2E%2E", "/static/..%2Fgate.py"):
        assert site.get(path).status in (403, 404)
