"""The coordinator's console, used without JavaScript."""

import io
import tomllib
import zipfile
from datetime import UTC, datetime

import numpy as np
import pytest
from console.visiting import Visitor, serving
from pandas.testing import assert_frame_equal
from studies import patients, train, write_study
from transport.processes import eventually

from fedstudy import load_results, load_study
from fedstudy.console.hub.hub_pages import hub_side
from fedstudy.consortium.contacts import Contact, contact_file
from fedstudy.consortium.jobs import jobs, recorded
from fedstudy.consortium.proposals import offers
from fedstudy.draft.init.table_study import draft_study
from fedstudy.hospital.post.letters import Standing
from fedstudy.transport import Hub, read_hub

TABLE = patients(gaps=0)


@pytest.fixture
def alone(tmp_path):
    with serving(hub_side(tmp_path)) as link:
        yield Visitor(link)


@pytest.fixture
def at_hub(tmp_path):
    sites = dict.fromkeys(["city", "St. Olav", "<u>coast"], datetime.now(UTC))
    Hub(folder=tmp_path, host="localhost", port=8002, sites=sites).save()
    with serving(hub_side(tmp_path)) as link:
        yield Visitor(link)


def drafted(visitor, table=TABLE):
    files = {"table": ("../ward.csv", table.to_csv(index=False))}
    page = visitor.press(visitor.get("new"), "Upload the table", files=files)
    assert "P000" not in page.answer.text
    return visitor.press(page, "Draft the study", {"label": "outcome", "site": "hospital", "patient": "patient"})


def until(visitor, page, words):
    return eventually(lambda: words in (now := visitor.get(page.url)).text and now, lambda: visitor.get(page.url).text)


@pytest.mark.slow
def test_a_study_is_drafted_as_init_does_and_edited_and_checked(alone, tmp_path):
    page = drafted(alone, TABLE.assign(smoker=np.where(TABLE["dose"] > 6, "yes", "")))
    (file,) = tmp_path.glob("console/drafts/*/study.toml")
    assert (
        file.read_text() == draft_study([file.parent / "tables/ward.csv"], "outcome", file, "hospital", "patient").text
    )
    assert "only you know what a blank means" in alone.press(page, "Save and check").text

    typed = page.value("text").replace("repeats = 20", "repeats = 2").replace("\n", "\r\n")
    changes = {"text": typed, "aim": 'To "see".', "column": ["age", "smoker"], "arm": ["local", "exact"], "blank": "no"}
    page = alone.press(page, "Save and check", changes)
    cases = (TABLE.query("hospital == 'north'")["outcome"] == "yes").sum()
    assert "No problem found." in page.text and f"north1201200{120 - cases} / {cases}" in page.text
    study = load_study(file)
    (variant,) = study.variants
    assert (study.aim, list(variant.schema.columns), list(variant.arms)) == (
        'To "see".',
        *map(changes.get, ("column", "arm")),
    )
    assert variant.evaluation.repeats == 2 and "# Drafted from the data alone." in file.read_text()

    before, page = file.read_text(), alone.press(page, "Save", {"text": "name = “Mine”"})
    assert "curly quote" in page.text and page.value("text") == "name = “Mine”" and file.read_text() == before
    alone.press(page, "Delete this draft")
    assert list(tmp_path.glob("console/drafts/*")) == []


def test_a_table_with_no_header_shows_no_patient(alone):
    page = alone.post("tables", files={"table": ("ward.csv", TABLE.to_csv(index=False, header=False))})
    assert "1 problem" in page.text and "P000" not in page.answer.text


def test_the_folders_own_study_is_offered_and_never_deleted(alone, tmp_path):
    file = write_study(tmp_path)
    page = alone.follow(alone.get(), "A generated study")
    assert alone.post(f"{page.url}/delete").status == 404 and file.exists()
    file.write_text(f"# Edited by hand.\n{file.read_text()}")
    page = alone.press(page, "Save", {"repeats": "7"})
    assert "changed elsewhere" in page.text and file.read_text().startswith("# Edited")
    alone.press(page, "Save")
    assert load_study(file).variants[0].evaluation.repeats == 7
    assert alone.get("sites").status == alone.post("propose").status == 404


def test_a_draft_is_proposed_to_the_ticked_hospitals_and_revised_and_retracted(at_hub, tmp_path):
    hub, form = read_hub(tmp_path), at_hub.press(drafted(at_hub), "Propose to hospitals…")
    assert "None is ticked" in at_hub.press(form, "Send the proposal", {"site": []}).text
    keys = {site: " ".join([str(at) * 4] * 8) for at, site in enumerate(hub.sites)}
    for site, key in keys.items():
        Contact(key=key).write(contact_file(hub, site))
    page = at_hub.press(form, "Send the proposal", {"note": "<u>Please"})
    (first,) = offers(hub)
    sent = tomllib.loads(first.letter(hub).text)
    assert (first.sites, first.note) == (list(hub.sites), "<u>Please") and not {"source", "simulate"} & sent.keys()

    reason = "</blockquote><u>No dose\u202e here."
    Contact(studies={first.study: Standing(state="declined", reason=reason)}).write(contact_file(hub, "city"))
    page = at_hub.get(page.url)
    assert "</blockquote><u>No dose here." in page.text and "u" not in page.tags and "1 declined" in at_hub.get().text
    assert not {"Start the run", "Run when all have approved"} & page.buttons.keys()

    form = at_hub.follow(page, "Revise…")
    at_hub.press(form, "Send the proposal")
    assert [one.study for one in offers(hub)] == [first.study]
    page = at_hub.press(form, "Send the proposal", {"site": ["city", "St. Olav"], "column": ["age", "sex", "stage"]})
    assert [(one.version, one.is_open, len(one.sites)) for one in offers(hub)] == [(1, False, 3), (2, True, 2)]
    assert (first.keys, list(offers(hub)[1].keys)) == (keys, ["city", "St. Olav"])
    assert "data.columns.dose was" in page.text and "Run when all have approved" in page.buttons
    at_hub.press(page, "Retract the proposal")
    assert not any(one.is_open for one in offers(hub))


def test_a_commands_run_is_watched_and_cancelled_and_its_report_is_inert(at_hub, tmp_path):
    with recorded(tmp_path, "By command", "0" * 64, {}, tmp_path / "out", real=True) as recorder:
        recorder.note(detail="Training exact.")
        page = at_hub.follow(at_hub.get("runs"), "By command")
        assert "Training exact." in page.text and at_hub.get(f"{page.url}/cancel").status == 405
        assert not recorder.is_set()
        at_hub.press(page, "Cancel the run")
        assert recorder.is_set()
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.html").write_text("<script></script>")
    policy = at_hub.follow(at_hub.get(page.url), "Open the report").answer.headers["content-security-policy"]
    assert policy.startswith("sandbox allow-same-origin; default-src 'none';") and "script" not in policy


@pytest.mark.slow
def test_a_simulation_outlives_its_console_and_is_cancelled_resumed_and_exported(tmp_path):
    file = write_study(tmp_path, training={"rounds": 60}, methods={"local": {}, "fedavg": {}})
    with serving(hub_side(tmp_path)) as link:
        visitor = Visitor(link)
        page = visitor.press(visitor.follow(visitor.get(), "A generated study"), "Save and simulate")
        assert "Starting" in page.text
        visitor.press(until(visitor, page, "Cancel the run"), "Cancel the run")
        visitor.press(until(visitor, page, "Cancelled"), "Resume the run")
    with serving(hub_side(tmp_path)) as link:
        visitor = Visitor(link)
        page = until(visitor, visitor.follow(visitor.get("runs"), "A generated study"), "Open the report")
        (job,) = jobs(tmp_path / "console")
        assert_frame_equal(load_results(job.out).summary, train(file).summary)
        page = visitor.press(page, "Prepare the paper and models")
        archive = visitor.session.get(visitor.origin + page.links["Download the paper and models"]).content
        assert {"paper.docx", "models/fedavg/model.onnx"} <= set(zipfile.ZipFile(io.BytesIO(archive)).namelist())


@pytest.mark.slow
def test_an_error_that_comes_before_a_jobs_record_is_shown(at_hub, tmp_path):
    page = at_hub.press(at_hub.press(drafted(at_hub), "Propose to hospitals…"), "Send the proposal")
    hub = read_hub(tmp_path)
    hub.model_copy(update={"sites": {"city": hub.sites["city"]}}).save()
    page = until(at_hub, at_hub.press(page, "Run when all have approved"), "Failed")
    assert "St. OlavThe hub in" in page.text and "has no such site" in page.text and jobs(tmp_path) == []
