"""The consoles in Chromium, with a real hub and three real sites. No file is passed by hand after enrolment."""

import re
import shutil
import signal
from contextlib import closing
from itertools import count

import pytest
from console.visiting import serving
from playwright.sync_api import expect
from report.test_browser import browser  # noqa: F401
from studies import one, patients
from transport.processes import PATIENCE, Network, eventually

from fedstudy import load_results
from fedstudy.console.hub.hub_pages import hub_side
from fedstudy.consortium.jobs import cancel, jobs, recorded
from fedstudy.files import write_whole
from fedstudy.hospital.peers import own_fingerprint
from fedstudy.transport import read_hub

pytestmark = pytest.mark.slow
expect.set_options(timeout=2_000 * PATIENCE)

UNLABELLED = """[...document.querySelectorAll('input:not([type=hidden]), select, textarea')]
    .filter(field => !field.labels.length && !field.ariaLabel).map(field => field.name)"""
SHOTS = count()
SIZES = {"north": 150, "south": 120, "St. Olav": 100}


class Consortium(Network):
    def __init__(self, folder):
        super().__init__(folder, list(SIZES))
        self.kits = {site: shutil.move(self.kit(site), folder / site) for site in SIZES}
        self.command("hub", "start", self.folder)
        self.sites = {site: self.command("site", "start", kit) for site, kit in self.kits.items()}


def link_of(console):
    console.says("Ctrl-C")
    return re.search(r"http\S+", console.output())[0]


class Tab:
    """A person who works in a console by keyboard."""

    def __init__(self, context, link, shots):
        self.link, self.shots, self.page = link, shots, context.new_page()
        self.page.goto(self.link)
        self.sees("fedstudy 0.")

    def reach(self, control):
        expect(control).to_be_visible()
        for _ in range(100):
            if control.evaluate("one => one === document.activeElement"):
                return
            self.page.keyboard.press("Tab")
        raise AssertionError(f"Tab does not reach {control}")

    def press(self, name, role="button"):
        self.reach(self.page.get_by_role(role, name=name, exact=True).first)
        with self.page.expect_navigation():
            self.page.keyboard.press("Enter")

    def follow(self, name):
        self.press(name, "link")

    def unfold(self, words):
        self.reach(self.page.locator("summary", has_text=words))
        self.page.keyboard.press("Enter")

    def type(self, label, text):
        self.reach(self.page.get_by_label(re.compile(f"^{label}")).first)
        self.page.evaluate("document.activeElement.select?.()")
        self.page.keyboard.type(text)

    def toggle(self, label):
        self.reach(self.page.get_by_role("checkbox", name=re.compile(f"^{label}")).first)
        self.page.keyboard.press("Space")

    def upload(self, label, table):
        file = {"name": "ward.csv", "mimeType": "text/csv", "buffer": table.to_csv(index=False).encode()}
        self.page.get_by_label(re.compile(f"^{label}")).set_input_files(file)

    def sees(self, words):
        expect(self.page.locator("body")).to_contain_text(words, use_inner_text=True)

    def is_sound(self):
        """The page fits a phone and a desk, and each field has a label. Its pictures are kept, to be looked at."""
        assert self.page.locator("h1").count() == 1 and self.page.evaluate(UNLABELLED) == []
        name = f"{next(SHOTS):02}"
        for width in (360, 1100):
            self.page.set_viewport_size({"width": width, "height": 600})
            self.page.screenshot(path=self.shots / f"{name}-{width}.png", full_page=True)
            assert self.page.evaluate("document.documentElement.scrollWidth") <= width, self.page.url


@pytest.fixture
def context(browser):  # noqa: F811
    """One browser, whose cookies all the consoles share."""
    with browser.new_context() as own:
        own.set_default_timeout(1_000 * PATIENCE)
        requests, complaints = [], []
        own.on("request", lambda request: requests.append(request))
        own.on("console", lambda message: complaints.append(message.text))
        own.on("weberror", lambda error: complaints.append(str(error.error)))
        yield own
        assert [one.url for one in requests if not one.url.startswith(("http://127.0.0.1:", "data:"))] == []
        assert [one.url for one in requests if "token" in one.headers.get("referer", "")] == []
        # Playwright's own timers are blocked in a report too.
        assert [one for one in complaints if "frame is sandboxed" not in one] == []


@pytest.fixture
def consortium(tmp_path):
    with closing(Consortium(tmp_path)) as running:
        yield running
        # A run outlives its console, and must not outlive a test that failed.
        for job in jobs(running.folder):
            cancel(running.folder, job)


def test_a_study_is_proposed_declined_revised_approved_and_run_and_each_site_opens_its_results(
    consortium, context, tmp_path
):
    consoles = [consortium.command("site", "console", kit) for kit in consortium.kits.values()]
    consoles.append(consortium.command("hub", "console", consortium.folder))
    *tabs, hub = (Tab(context, link_of(console), tmp_path / "shots") for console in consoles)
    sites = dict(zip(SIZES, tabs, strict=True))
    north, south, olav = sites.values()
    hub.follow("Hospitals")
    for kit in consortium.kits.values():
        hub.sees(own_fingerprint(kit))
    hub.is_sound()

    # The coordinator drafts it from a table of other generated patients.
    hub.follow("Studies")
    hub.follow("New study")
    hub.upload("Table", patients(seed=1))
    hub.is_sound()
    hub.press("Upload the table")
    hub.type("Outcome", "outcome")
    hub.type("Hospital", "hospital")
    hub.type("Patient", "patient")
    hub.is_sound()
    hub.press("Draft the study")
    hub.type("Name", "Relapse after surgery")
    hub.type("Aim", "To find who needs an earlier visit.")
    for arm in ("pooled", "fedavg", "trees"):
        hub.toggle(arm)
    hub.type("Repeats", "1")
    hub.press("Save and check")
    hub.sees("No problem found.")
    hub.is_sound()
    hub.press("Propose to hospitals…")
    hub.type("Note", "As we agreed in May.")
    hub.is_sound()
    hub.press("Send the proposal")

    # Each hospital has only its own table, and St. Olav spells it in its own way.
    table = patients(SIZES)
    tables = dict(iter(table.groupby("hospital")))
    tables["St. Olav"] = tables["St. Olav"].assign(sex=table["sex"].map({"m": "1", "f": "2"}))
    north.sees("Connected to the hub")
    north.follow("Relapse after surgery")
    north.sees("As we agreed in May.")
    north.follow("Check it against our data")
    north.follow("edit the source as text")
    north.is_sound()
    north.follow("Choose your data")
    north.upload("Upload a table", tables["north"])
    north.is_sound()
    for button in ("Continue", "Save and continue"):
        north.press(button)
    north.type("Your name", "Dr Lind")
    north.press("Approve this study")

    south.follow("Relapse after surgery")
    south.unfold("Decline it")
    south.type("Reason", "Our doses are not reliable. Please leave them out.")
    south.type("Your name", "Dr Okafor")
    south.is_sound()
    south.press("Decline the study")
    hub.sees("Our doses are not reliable. Please leave them out.")
    hub.sees("Approved")
    hub.is_sound()

    hub.follow("Revise…")
    hub.toggle("dose")
    hub.type("Note", "Now <b>without</b> the dose.")
    hub.press("Send the proposal")
    hub.press("Run when all have approved")
    hub.sees("Waiting for north, south and St. Olav to approve")
    hub.is_sound()
    hub.press("Cancel the run")
    hub.press("Resume the run")

    for name, site in sites.items():
        site.follow("Inbox")
        site.sees("Revised or retracted by the hub")
        if site is south:
            site.is_sound()
        site.follow("Relapse after surgery")
        site.sees("data.columns.dose was taken out.")
        site.sees("Now <b>without</b> the dose.")
        if site is south:
            site.is_sound()
        site.follow("Check it against our data")
        if site is not north:
            site.upload("Upload a table", tables[name])
            site.press("Continue")
        if site is olav:
            site.sees("1 column needs your decision: sex.")
            site.type("What 1 means", "m")
            site.type("What 2 means", "f")
            site.toggle("I have checked this")
            site.is_sound()
        site.press("Save and continue")
        site.sees(f"{SIZES[name]} records of {SIZES[name]} patients")
        site.type("Your name", "Dr Berg")
        if site is olav:
            site.toggle("Keep our patients’ test predictions")
            site.press("Approve this study")
            site.sees("Not approved yet")
            site.is_sound()
        site.press("Approve this study")
        site.sees("The hub can now run this study here.")

    hub.sees("The results have been sent to the hospitals.")
    hub.is_sound()
    hub.follow("Open the report")
    (job,) = jobs(consortium.folder)
    results, report = load_results(job.out), hub.page.inner_text("body")
    assert set(results.summary["method"]) == {"local", "exact"} and "Relapse after surgery" in report
    for name, site in sites.items():
        site.follow("Results")
        if site is north:
            site.is_sound()
        site.follow("This hospital’s results")
        site.sees(f"AUROC was {one(results.summary, method='exact', site=name, metric='auroc')['mean']:.3f} for exact")
        site.follow("the report")
        assert site.page.inner_text("body") == report
        site.page.goto(site.link)

    with north.page.expect_download() as download:
        north.follow("Results")
        north.page.get_by_role("link", name="Download the model").click()
    assert b"model/weights.safetensors" in download.value.path().read_bytes()

    hub.page.goto(hub.link)
    hub.sees("3 of 3 approved")
    hub.is_sound()
    hub.follow("Relapse after surgery")
    hub.press("Count patients and check readiness")
    cases = (tables["south"]["outcome"] == "yes").sum()
    expect(hub.page.locator(".figures tr", has_text="south").first).to_have_text(re.compile(f"approved120{cases}$"))
    hub.is_sound()

    for steps in (["What left"], ["Relapse after surgery"], ["What left", "Read the log, line by line"], ["Policy"]):
        for link in steps:
            south.follow(link)
        south.is_sound()
    south.follow("Approvals")
    south.unfold("Withdraw it")
    south.type("Your name", "Dr Okafor")
    south.is_sound()
    south.press("Withdraw the approval")
    hub.follow("Version 2")
    hub.sees("Withdrawn")

    hub.follow("Hospitals")
    hub.unfold("Remove a hospital")
    hub.type("Hospital to remove", "north")
    hub.is_sound()
    hub.press("Remove the hospital")
    assert list(read_hub(consortium.folder).sites) == ["south", "St. Olav"]

    south.follow("Inbox")
    consortium.sites["south"].end(signal.SIGKILL)
    south.sees("The site is not running")
    for tab, console in zip((*tabs, hub), consoles, strict=True):
        tab.page.close()
        assert console.end(signal.SIGINT) == 0 and console.output().count("token=") == 1


def test_a_report_runs_no_script_and_another_port_gets_no_cookie(context, tmp_path):
    (tmp_path / "other").mkdir()
    with serving(hub_side(tmp_path)) as link, serving(hub_side(tmp_path / "other")) as elsewhere:
        with recorded(tmp_path / "console", "Planted", "0" * 64, {}, tmp_path / "out", real=False):
            write_whole(tmp_path / "out/report.html", "<p>fine</p><script>document.write('ran')</script>")
        tab = Tab(context, link, tmp_path / "shots")
        tab.is_sound()
        tab.follow("Runs")
        tab.is_sound()
        tab.follow("Planted")
        tab.follow("Open the report")
        assert tab.page.inner_text("body") == "fine"

        # A cookie for this host would go to every port, but for its path.
        other = elsewhere.partition("login")[0]
        assert context.cookies(other) == [] and len(context.cookies(tab.page.url)) == 1
        # A link in an e-mail is followed from another site.
        tab.page.goto(f"data:text/html,<a href='{elsewhere}'>Console</a>")
        tab.follow("Console")
        tab.sees("No draft yet")
        assert tab.page.evaluate("document.cookie") == ""
        tab.page.close()


def test_a_study_is_drafted_and_simulated_with_no_hub_and_no_javascript(browser, tmp_path):  # noqa: F811
    with serving(hub_side(tmp_path)) as link, browser.new_context(java_script_enabled=False) as context:
        context.set_default_timeout(1_000 * PATIENCE)
        page = (tab := Tab(context, link, tmp_path / "shots")).page
        page.get_by_role("link", name="New study").click()
        tab.upload("Table", patients())
        page.get_by_role("button", name="Upload the table").click()
        page.locator("[name=label]").select_option("outcome")
        page.get_by_role("button", name="Draft the study").click()
        tab.is_sound()
        for arm in ("pooled", "fedavg", "trees"):
            page.get_by_role("checkbox", name=re.compile(f"^{arm}")).uncheck()
        page.get_by_label("Repeats").first.fill("1")
        page.get_by_role("button", name="Save and simulate").click()
        tab.sees("A simulation, begun on")
        eventually(lambda: [job for job in jobs(tmp_path / "console") if not job.is_live])
        page.reload()
        page.get_by_role("link", name="Open the report").click()
        expect(page.locator("h1").first).to_have_text("Predicting outcome")
