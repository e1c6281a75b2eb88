"""A study of pooled embeddings from proposal to results, with a real hub, three real sites and both consoles."""

import io
import os
import re
import shutil
import zipfile
from contextlib import closing
from urllib.parse import urljoin

import numpy as np
import pytest
import tomlkit
from console.visiting import Visitor, serving
from frozen import frozen_tiles, network_file
from hospitals import assert_same_numbers
from slides import write_bags
from studies import train
from transport.processes import PATIENCE, Network, eventually

from fedstudy import load_model, load_results
from fedstudy.cli.main import app
from fedstudy.console.hub.hub_pages import hub_side
from fedstudy.console.site.site_pages import site_side
from fedstudy.hospital.log import audit
from fedstudy.hospital.post import inbox
from fedstudy.hospital.post.returns import returned

pytestmark = pytest.mark.slow

SITES = ("north", "south", "west")
RIDGE = {"type": "exact", "model": {"type": "logistic", "l2": "auto"}}
ARMS = {"image": RIDGE, "both": RIDGE | {"preprocess": {"predictors": "both"}}, "fedavg": {}}


def say(*arguments):
    app(list(map(str, arguments)), standalone_mode=False)


def written(folder):
    sources = {}
    for seed, site in enumerate(SITES):
        sources[site] = {"path": str(write_bags(folder / site, 40, 3, seed=seed)), "salt": f"the salt of {site}"}
        (folder / f"{site}.toml").write_text(tomlkit.dumps(sources[site]), encoding="utf-8")
    data = {"label": "ill", "classes": ["no", "yes"], "patient": "id", "pool": "patient"}
    return frozen_tiles(
        folder,
        0,
        name="Tiles",
        data=data | {"columns": {"marker": {"type": "number", "range": [-6, 6]}}},
        source={"path": None, "patient_pattern": None},
        simulate=None,
        sites=sources,
        privacy=None,
        model={"type": "attention", "l2": None, "units": 16, "attention_units": 8},
        training={"rounds": 2, "batch_size": 8, "learning_rate": 0.01},
        methods=ARMS,
        evaluation={"test": 0.3, "metric": None},
    )


def every_page(visitor):
    """Follows every link within a console, and returns the answers by their address."""
    waiting, answers = [visitor.home], {}
    while waiting:
        if (address := waiting.pop()) not in answers:
            answers[address] = answer = visitor.session.get(address, timeout=PATIENCE)
            assert answer.status_code == 200, (address, answer.text)
            if "html" in answer.headers["content-type"]:
                links = (urljoin(address, link).partition("#")[0] for link in re.findall('href="(.*?)"', answer.text))
                waiting += [link for link in links if link.startswith(visitor.home)]
    return answers


def test_a_study_of_embeddings_is_proposed_approved_and_run_and_its_models_predict_at_a_site(tmp_path, monkeypatch):
    study, out = written(tmp_path / "study"), tmp_path / "out"
    (tmp_path / "network").mkdir()
    with closing(Network(tmp_path / "network", SITES)) as network:
        hub, kits = network.folder, {site: shutil.move(network.kit(site), tmp_path / site) for site in SITES}
        network.command("hub", "start", hub)
        # No site shares the hub's cache, so each has only the network that it is sent.
        for site, kit in kits.items():
            own = os.environ | {"FEDSTUDY_CACHE": str(tmp_path / f"cache of {site}")}
            network.python("-m", "fedstudy", "site", "start", kit, env=own)
        for site in network.started[1:]:
            site.says("Connected")
        say("hub", "propose", hub, study)
        for site, kit in kits.items():
            (proposal,) = eventually(lambda kit=kit: inbox.proposals(kit))
            (kit / "policy.toml").write_text("allow_wide_fits = true", encoding="utf-8")
            say("site", "approve", kit, proposal.study, "--source", study.with_name(f"{site}.toml"), "--yes")
        run = network.run(study, out)
        simulated = train(study)
        assert run.popen.wait(6 * PATIENCE) == 0, run.output()
        with serving(hub_side(hub)) as link:
            at_hub = every_page(Visitor(link))
        with serving(site_side(kits["north"])) as link:
            at_site = every_page(Visitor(link))

    assert_same_numbers(simulated, load_results(out))
    asked = {(entry.arm, entry.task) for entry in audit.entries(kits["north"])}
    assert {("image", "SumLosses"), ("both", "SumLosses"), ("fedavg", "TrainRound")} <= asked
    assert "SumRows" not in {task for _, task in asked}
    assert any(address.endswith("/report") for address in at_hub)
    for path in (path for path in out.rglob("*") if path.is_file()):
        assert not re.search(rb"P\d+_\d\.png|data:image/(png|jpeg|webp)", path.read_bytes()), path

    manifest = study.with_name("north") / "manifest.csv"
    risks = {arm: load_model(simulated.folder / "models/main" / arm).predict_proba(manifest) for arm in ARMS}
    network_file(study.parent).unlink()
    monkeypatch.setenv("FEDSTUDY_CACHE", str(tmp_path / "another computer"))
    (back,) = returned(kits["north"])
    assert {folder.name for folder in back.models} == set(ARMS)
    for at, folder in enumerate(back.models):
        (download,) = (answer for address, answer in at_site.items() if address.endswith(f"/models/{at}"))
        zipfile.ZipFile(io.BytesIO(download.content)).extractall(tmp_path / folder.name)
        own = load_model(tmp_path / folder.name / "model").predict_proba(manifest)
        assert len(own) == 40 and np.array_equal(own, risks[folder.name])
