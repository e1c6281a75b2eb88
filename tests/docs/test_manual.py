"""The reference agrees with the code, the pages link up, and the site builds and can be searched."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from images import scan_study, tile_study
from report.test_browser import browser  # noqa: F401
from studies import write_study

import fedstudy
from fedstudy.data.cohort.simulate import Simulate
from fedstudy.data.criteria import Criterion
from fedstudy.data.history_keys import LongColumn, Omop, OmopColumn, OmopOutcome
from fedstudy.data.schema import Column, Schema
from fedstudy.data.source import LongTable, Source, SourceColumn
from fedstudy.evaluation.evaluation_settings import Evaluation, Explain
from fedstudy.hospital.policy import Policy
from fedstudy.models.regression.terms.term_keys import Spline
from fedstudy.models.training import Training
from fedstudy.outcomes.classes.class_metrics import METRICS
from fedstudy.preprocess.balance import Balance
from fedstudy.preprocess.images.augment import Augment
from fedstudy.preprocess.preprocess_settings import Preprocess
from fedstudy.privacy.budget import DifferentialPrivacy
from fedstudy.results.results_folder import TABLES
from fedstudy.study.catalogue import METHODS, MODELS
from fedstudy.study.privacy_settings import Privacy
from fedstudy.version import VERSION

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
GENERATOR = runpy.run_path(str(DOCS / "generate.py"))
KINDS = [
    *(Criterion, Omop, OmopColumn, OmopOutcome, LongTable, LongColumn),
    *(Schema, Column, Source, SourceColumn, Simulate, Preprocess, Training, Balance, Augment, Evaluation, Explain),
    *(Privacy, DifferentialPrivacy, Policy, Spline, *MODELS.values(), *METHODS.values()),
]
FIELDS = [(field.alias or name, field) for kind in KINDS for name, field in kind.model_fields.items()]


def text(page):
    return (DOCS / page).read_text(encoding="utf-8")


def test_every_key_has_one_line_of_meaning_and_none_is_stale():
    tables = GENERATOR["key_tables"]()
    keys = {name for table, _, own in tables for name in (table, *(f"{table}.{key}" for key in own))}
    meanings = GENERATOR["MEANINGS"]
    assert (sorted(keys - set(meanings)), sorted(set(meanings) - keys)) == ([], []), "Mend docs/keys.toml."
    lines = [entry["meaning"] if isinstance(entry, dict) else entry for entry in meanings.values()]
    assert [line for line in lines if "\n" in line or not line.endswith(".")] == []


def test_the_generated_pages_are_current():
    stale = [path.name for path, made in GENERATOR["pages"]().items() if text(path) != made]
    assert stale == [], "Run `python docs/generate.py`."


def test_every_key_metric_and_column_is_documented():
    keys = text("reference/keys.md")
    names = [*(key for key, _ in FIELDS), *MODELS, *METHODS]
    assert [name for name in names if not re.search(rf"`{name}`|\.{name}\]`", keys)] == []
    assert [name for name in METRICS if f"`{name}`" not in text("reference/metrics.md")] == []
    sections = dict(re.findall(r"## (\S+)\n\n.*Its columns are (.*)", text("reference/result-tables.md")))
    listed = {file: re.findall(r"`(\w+)`", columns) for file, columns in sections.items()}
    assert listed == {table.file: [column.name for column in table.columns] for table in TABLES}


def documented_defaults(condition=r"\)"):
    """Yields each key whose default is given as a TOML value that `condition` follows, with that value."""
    for key, facts in re.findall(r"(?m)^- \*\*`(\w+)`\*\* \(.*?; default (.*?\))\. ", text("reference/keys.md")):
        for value in re.findall(rf"`([^`]+)`{condition}", facts):
            with suppress(tomllib.TOMLDecodeError):
                yield key, tomllib.loads(f"value = {value}")["value"]


def test_the_documented_defaults_are_the_real_ones():
    real = {}
    for key, field in FIELDS:
        if not field.is_required() and field.default is not None:
            real.setdefault(key, []).append(field.get_default(call_default_factory=True))
    documented = [(key, value) for key, value in documented_defaults() if key in real]
    assert len(documented) > 50 and [(key, value) for key, value in documented if value not in real[key]] == []


@pytest.mark.parametrize(("kind", "study"), [("pictures", tile_study), ("scans", scan_study)])
def test_the_documented_defaults_for_images_are_those_of_a_loaded_study(tmp_path, kind, study):
    (variant,) = fedstudy.load_study(study(tmp_path, 0, preprocess=None)).variants
    documented, real = dict(documented_defaults(f" for {kind}")), variant.arms["fedavg"].preprocess
    assert len(documented) >= 2 and documented == {key: getattr(real, key) for key in documented}
    assert variant.schema.drop_duplicates


def test_every_command_in_the_manual_is_spelt_as_the_program_reads_it():
    commands = dict(GENERATOR["commands"]())
    examples = "".join(block for page in PAGES for block in code(page))
    lines = re.findall(r"(?m)^(?:sudo .*/bin/)?(fedstudy [a-z].*)", examples)
    assert len(lines) > 30
    for line in lines:
        words = shlex.split(line.removesuffix("&"), comments=True)
        length = 2 if " ".join(words[:2]) in commands else 3
        commands[" ".join(words[:length])].make_context(line, words[length:])


def code(page, language=r"\w*"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text(page))


@pytest.mark.parametrize(
    "page",
    [
        *("explanation/balancing", "explanation/boosted-trees", "explanation/importance", "explanation/new-hospitals"),
        *("explanation/regression", "explanation/overall-results", "explanation/thresholds"),
        "explanation/sample-size",
        *("how-to/write-a-paper", "reference/curation", "reference/keys", "reference/metrics"),
    ],
)
def test_a_pages_settings_are_accepted_in_a_study(tmp_path, page):
    settings = tomllib.loads(code(f"{page}.md", "toml")[0])
    settings["model"] = {"hidden": None} | settings.get("model", {})
    base = fedstudy.load_study(write_study(tmp_path, model={"hidden": None}))
    changed = fedstudy.load_study(write_study(tmp_path, **settings))
    assert (changed.about, changed.variants[0].resolved()) != (base.about, base.variants[0].resolved())


def anchors(page):
    """Returns the page's anchors, as GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", text(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading_in_it():
    links = [
        (page.name, page.parent / (file or page.name), anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text(page))
    ]
    assert links and [link for link in links if not link[1].exists()] == []
    assert [(page, file.name, anchor) for page, file, anchor in links if anchor and anchor not in anchors(file)] == []


def test_the_files_that_the_source_names_exist():
    named = {page for file in (ROOT / "src").rglob("*.py") for page in re.findall(r"docs/[\w/-]+\.md", text(file))}
    assert [page for page in named if not (ROOT / page).exists()] == []


def test_the_citation_is_of_this_release():
    assert f"\nversion: {VERSION}\n" in text(ROOT / "CITATION.cff")


@pytest.mark.slow
def test_the_site_builds_without_a_warning_and_its_search_works_offline(tmp_path, browser):  # noqa: F811
    subprocess.run([sys.executable, "-m", "sphinx", "-W", "--keep-going", "-q", DOCS, tmp_path], check=True)
    page, fetched = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(f"{(tmp_path / 'search.html').as_uri()}?q=revocation")
    page.locator("ul.search a").first.click()
    page.wait_for_url("**/how-to/certificates.html*")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert [url for url in fetched if not url.startswith(("file:", "data:"))] == []


def test_the_files_that_the_manual_names_exist():
    named = re.findall(r"`([\w/]+/(?:\w+\.py)?)`", text("architecture.md"))
    named += re.findall(r"`(?:python )?((?:examples|benchmarks|tests)/[\w/.]+)", "".join(map(text, PAGES)))
    missing = [path for path in named if not any((top / path).exists() for top in (ROOT, ROOT / "src/fedstudy"))]
    assert len(named) > 40 and missing == []
