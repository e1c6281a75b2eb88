"""Stored files that were cut short, changed or deleted, and names that are hard to store."""

import json
import os
import shutil
import zipfile
from pathlib import Path, PureWindowsPath

import pytest
from hospitals import Hospitals
from pandas.testing import assert_frame_equal
from studies import COLUMNS, arm, patients, train, write_study

import fedstudy
from fedstudy import RunError, StudyError, load_model, transport
from fedstudy.federation.remote import Logged
from fedstudy.federation.store import Checkpoints
from fedstudy.files import folder_name
from fedstudy.plugins import Plugin
from fedstudy.predict.model_folder import model_files, read_files, write_card
from fedstudy.predict.scrubbing import scrub
from fedstudy.results.results_folder import load_results
from fedstudy.results.run_record import read_record
from fedstudy.runner.planning.plan import plan_file
from fedstudy.runner.variant_run import run_plan

TESTS = Path(__file__).parents[1]
METHODS = {
    "local": {},
    "transfer": {},
    "scaffold": arm("scaffold"),
    "exact": arm("exact", "logistic"),
    "fedavg": {},
}
SMALL = {"evaluation": {"repeats": 2}, "training": {"rounds": 4, "local_epochs": 1}}


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def emptied(path):
    path.write_bytes(b"")


def stop(plan, out, arm, done):
    """Runs until this share of this arm is done."""

    def progress(variant, name, share):
        if name == arm and share >= done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_plan(plan, out, progress)


def numbers(folder):
    files = [*folder.rglob("*.csv"), *model_files(folder)]
    assert len(files) == len(read_record(folder).digests) > 15
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    study = write_study(tmp_path_factory.mktemp("unbroken"), methods=METHODS, **SMALL)
    return plan_file(study, {}), train(study).folder


@pytest.mark.parametrize(
    ("arm", "where", "damage"),
    [
        ("fedavg", "coordinator", cut_short),
        ("scaffold", "sites", flip_a_bit),
        ("local", "south", Path.unlink),
        pytest.param("transfer", "sites", cut_short, marks=pytest.mark.slow),
        pytest.param("scaffold", ".work", emptied, marks=pytest.mark.slow),
        pytest.param("local", "coordinator", flip_a_bit, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_run_with_damaged_checkpoints_resumes_to_the_unbroken_numbers(unbroken, tmp_path, arm, where, damage):
    plan, whole = unbroken
    stop(plan, tmp_path, arm, 0.7)
    stored = [path for path in (tmp_path / ".work").rglob("*.safetensors") if where in path.parts]
    assert stored
    for path in stored:
        damage(path)
    run_plan(plan, tmp_path)
    assert numbers(tmp_path) == numbers(whole)


@pytest.mark.slow
def test_so_it_does_whichever_one_file_is_damaged(tmp_path):
    methods = {"local": {}, "transfer": {}, "scaffold": arm("scaffold")}
    study = write_study(tmp_path, patients({"north": 70, "south": 60}), methods=methods, **SMALL)
    plan, whole = plan_file(study, {}), train(study).folder
    for name in ("local", "scaffold"):
        stop(plan, tmp_path / name, name, 0.98 if name == "local" else 0.7)
        for at, path in enumerate((tmp_path / name / ".work").rglob("*.safetensors")):
            copy = shutil.copytree(tmp_path / name, tmp_path / f"{name}{at}")
            cut_short(copy / path.relative_to(tmp_path / name))
            run_plan(plan, copy)
            assert numbers(copy) == numbers(whole)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for letter in "abc":
        checkpoints.save("rounds", Logged(digest=letter * 64))
    last, earlier = sorted(tmp_path.iterdir(), key=lambda path: len(path.name))
    last.write_bytes(last.read_bytes().replace(b"c" * 64, b"d" * 64))
    assert checkpoints.find("rounds", Logged) == Logged(digest="b" * 64)
    cut_short(earlier)
    assert checkpoints.find("rounds", Logged) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["local", "scaffold"])
def test_a_hospital_makes_again_what_its_kit_has_lost(tmp_path, name):
    sites = Hospitals(tmp_path, methods={name: METHODS[name]}, **SMALL).approve()
    whole = sites.run(out="whole")
    stop(sites.plan(), tmp_path / "deployed", name, 0.4)
    for path in sites.kits["south"].glob("studies/*/runs/**/*.safetensors"):
        cut_short(path)
    sites.restart("south")
    assert_frame_equal(sites.run().metrics, whole.metrics, check_exact=True)
    assert sum("A task failed (lost)" in line for line in sites.told) == 1


@pytest.mark.slow
@pytest.mark.parametrize("record", ["rounds", "stores"])
def test_under_differential_privacy_a_hospital_does_not_train_a_round_whose_record_is_damaged(tmp_path, record):
    columns = COLUMNS | {name: {"type": "number", "range": [0, 120]} for name in ("age", "dose")}
    privacy = {"dp": {"epsilon": 4, "delta": 1e-5}}
    sites = Hospitals(tmp_path, methods={"fedavg": {}}, data={"columns": columns}, privacy=privacy, **SMALL).approve()
    stop(sites.plan(), tmp_path / "deployed", "fedavg", 0.4)
    shutil.rmtree(tmp_path / "deployed/.work")
    for path in sites.kits["south"].glob(f"studies/*/runs/*/{record}/**/*.safetensors"):
        cut_short(path)
    with pytest.raises(RunError, match="Site south refused: its record of a round under differential privacy"):
        sites.run()


@pytest.mark.parametrize("lost", ["models", "models/main/local/south", "models/main/exact/weights.safetensors"])
def test_a_resumed_run_saves_again_the_models_that_were_lost(unbroken, tmp_path, lost):
    plan, whole = unbroken
    stop(plan, tmp_path, "fedavg", 0.5)
    (cut_short if (tmp_path / lost).is_file() else shutil.rmtree)(tmp_path / lost)
    run_plan(plan, tmp_path)
    assert numbers(tmp_path) == numbers(whole)


def test_a_finished_run_without_its_models_says_so_and_its_tables_still_open(unbroken, tmp_path):
    plan, whole = unbroken
    copy = shutil.copytree(whole, tmp_path / "copy")
    shutil.rmtree(copy / "models")
    with pytest.raises(StudyError, match=r"missing or have changed: models/main/exact/model\.json"):
        run_plan(plan, copy)
    assert_frame_equal(load_results(copy).summary, load_results(whole).summary)


def test_a_table_that_has_lost_rows_is_refused_and_other_line_ends_are_not(unbroken, tmp_path):
    copy = shutil.copytree(unbroken[1], tmp_path / "copy")
    for path in [*copy.rglob("*.csv"), *copy.rglob("*.json")]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    run_plan(unbroken[0], copy)
    assert_frame_equal(load_results(copy).metrics, load_results(unbroken[1]).metrics)
    (copy / "metrics.csv").write_text("".join((copy / "metrics.csv").read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(StudyError, match=r"metrics\.csv: This table is missing, or is no longer as fedstudy wrote it"):
        load_results(copy)


@pytest.mark.parametrize("other", ["exact", "scaffold"])
def test_another_models_weights_are_refused_even_if_they_have_the_same_shape(unbroken, tmp_path, other):
    copy = shutil.copytree(unbroken[1] / "models/main/fedavg", tmp_path / "copy")
    shutil.copy(unbroken[1] / "models/main" / other / "weights.safetensors", copy)
    with pytest.raises(StudyError, match=r"weights\.safetensors: This is damaged, or belongs to another model"):
        load_model(copy)


def test_a_model_whose_card_was_edited_is_refused(unbroken, tmp_path):
    card = shutil.copytree(unbroken[1] / "models/main/fedavg", tmp_path / "copy") / "model.json"
    fields = json.loads(card.read_text())
    card.write_text(json.dumps(fields, indent=4))
    assert load_model(card.parent).classes == fields["data"]["classes"]
    fields["data"]["classes"].reverse()
    card.write_text(json.dumps(fields))
    with pytest.raises(StudyError, match="changed after the model was saved"):
        load_model(card.parent)


def test_an_old_model_has_no_digest_and_refuses_weights_that_do_not_suit_it(tmp_path):
    shutil.unpack_archive(TESTS / "predict/models_of_format_1.zip", tmp_path)
    names = ["logistic", "trees", "gaussian", "ensemble", "cnn"]
    weights = {name: (tmp_path / name / "weights.safetensors").read_bytes() for name in names}
    for name, other in ((name, other) for name in names for other in names if other != name):
        (tmp_path / name / "weights.safetensors").write_bytes(weights[other])
        with pytest.raises(StudyError, match="belongs to another model"):
            load_model(tmp_path / name)


def test_old_results_open_once_scrubbed_and_their_models_then_have_digests(tmp_path):
    with zipfile.ZipFile(TESTS / "stored/0.1.0.zip") as archive:
        archive.extractall(tmp_path)
    folder = tmp_path / "simulated"
    before, done = load_results(folder).metrics, scrub(folder)
    assert done.rewritten and not done.problems
    assert_frame_equal(train(tmp_path / "study.toml", folder).metrics, before)
    for model in done.rewritten:
        assert load_model(model).classes and json.loads((model / "model.json").read_text())["digests"]
    os.truncate(folder / "metrics.csv", (folder / "metrics.csv").stat().st_size - 3)
    with pytest.raises(StudyError, match=r"metrics\.csv"):
        load_results(folder)


LONG = "医" * 90
NAMES = [
    "card.html",
    "model.json",
    "card.html.partial",
    LONG,
    LONG + "院",
    "CON",
    "nul.x",
    "Com1",
    "..",
    "a/b",
]


def test_any_name_is_a_folder_of_its_own_on_any_system():
    names = [*NAMES, "%43ON", "card%2Ehtml", "CARD.HTML ", "/" * 100, "lpt¹", "aux .txt", folder_name(LONG)]
    folders = list(map(folder_name, names))
    assert len({folder.casefold() for folder in folders}) == len(names)
    for folder in folders:
        assert len(folder.encode()) <= 255 and PureWindowsPath(folder).parts == (folder,)
        assert folder.split(".")[0].strip().upper() not in ("CON", "NUL", "COM1", "LPT¹", "AUX")
    assert [folder_name(name) for name in ("St. Olav", "Conway", "北京")] == ["St. Olav", "Conway", "北京"]


@pytest.mark.slow
def test_a_study_runs_whatever_its_sites_arms_and_variants_are_called(tmp_path):
    study = write_study(
        tmp_path,
        patients(dict.fromkeys(NAMES, 50)),
        methods={"card.html": arm("local"), LONG: arm("fedavg")},
        variants={"variants.svg": {}, LONG: {"seed": 1}},
        evaluation={"repeats": 2, "validation": 0.2},
        training={"rounds": 1},
    )
    results = fedstudy.run(study, tmp_path / "out")
    assert set(NAMES) < set(results.metrics["site"])
    own, shared = (results.folder / "models" / folder_name(LONG) / folder_name(name) for name in ("card.html", LONG))
    assert (own / "card.html").is_file() and (shared / "card.html").is_file()
    assert all(load_model(home).classes for home in (shared, *(own / folder_name(site) for site in NAMES)))


@pytest.mark.slow
def test_a_hub_makes_a_kit_for_any_name(tmp_path):
    transport.init(tmp_path, "localhost", 8002, [LONG, "CON"])
    assert {transport.read_kit(kit).site for kit in (tmp_path / "kits").iterdir()} == {LONG, "CON"}


@pytest.mark.parametrize(
    "twins", [{"methods": {"Own": arm("local"), "own": arm("local")}}, {"variants": {"É": {}, "é": {"seed": 1}}}]
)
def test_names_that_would_share_a_folder_where_case_does_not_count_are_refused(tmp_path, twins):
    with pytest.raises(StudyError, match="same"):
        fedstudy.load_study(write_study(tmp_path, **twins))


def test_a_model_whose_plug_in_is_missing_names_the_package_and_is_not_called_damaged(unbroken, tmp_path):
    copy = shutil.copytree(unbroken[1] / "models/main/fedavg", tmp_path / "copy")
    theirs = {"model": {"type": "forest"}, "plugin": Plugin("model", "forest", "acme-models", "1.2")}
    write_card(copy, read_files(copy)[0].model_copy(update=theirs))
    with pytest.raises(StudyError, match=r"acme-models 1\.2 is needed, and is not installed\. Install acme-models\.$"):
        load_model(copy)
