"""Studies on generated pictures and scans. They are kept too small for the disclosure rules, so those are off."""

import contextlib
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import SimpleITK
import tomlkit
from studies import NO_RULES
from typer.testing import CliRunner

from fedstudy.cli.main import app
from fedstudy.data.imaging.cache import rendered
from fedstudy.data.readers.reader import read_source
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.draft.demo.generated import write_phantoms, write_tiles

TINY = {"type": "cnn", "name": "test_resnet", "weights": "random"}  # timm's own, of half a million weights


def _written(folder, study, changes):
    """Each keyword is merged into its table; None removes a table or key."""
    for key, value in changes.items():
        if isinstance(value, dict) and key != "methods":
            value = {name: inner for name, inner in (study.get(key, {}) | value).items() if inner is not None}
        study[key] = value
    text = tomlkit.dumps({key: value for key, value in study.items() if value is not None})
    (folder / "study.toml").write_text(text, encoding="utf-8")
    return folder / "study.toml"


def tile_study(folder, patients=24, each=2, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    if patients and not (folder / "tiles").exists():
        write_tiles(folder / "tiles", patients, each)
    study = {
        "name": "Generated tiles",
        "data": {"kind": "image", "classes": ["blue", "brown"]},
        "source": {"path": "tiles", "patient_pattern": r"^P\d+"},
        "simulate": {"sites": 3, "holdout": 0.25},
        "preprocess": {"size": 32},
        "model": TINY,
        "training": {"rounds": 1, "local_epochs": 1, "batch_size": 8, "learning_rate": 0.003},
        "methods": {"fedavg": {}},
        "evaluation": {"test": 0, "validation": 0.3, "metric": "accuracy"},
        "privacy": NO_RULES,
    }
    return _written(folder, study, changes)


def scan_study(folder, patients=16, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    if patients and not (folder / "phantoms").exists():
        write_phantoms(folder / "phantoms", patients)
    study = {
        "name": "Generated scans",
        "data": {"kind": "volume", "label": "grade", "classes": ["low", "high"], "patient": "patient"},
        "source": {"path": "phantoms/manifest.csv"},
        "simulate": {"sites": 2, "holdout": 4},
        "preprocess": {"spacing": 2.5},
        "model": {"type": "resnet3d"},
        "training": {"rounds": 1, "local_epochs": 1, "batch_size": 4},
        "methods": {"fedavg": {}},
        "evaluation": {"test": 0, "validation": 0.3},
        "privacy": NO_RULES,
    }
    return _written(folder, study, changes)


def follow_tutorial(page, folder):
    """Runs a page's commands in this process, which has torch loaded already."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text(encoding="utf-8")
    with contextlib.chdir(folder):
        for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
            if line.startswith("fedstudy "):
                command(*shlex.split(line)[1:])
            else:
                subprocess.run(line, shell=True, check=True)


def command(*arguments):
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0


def read(path, classes=("blue", "brown"), rendering=None, data=(), **source):
    """The reading of one source, with each row's decoded image."""
    schema = Schema.model_validate({"kind": "image", "classes": list(classes)} | dict(data))
    reading = read_source(schema, Source(path=str(path), **source), renderings=[rendering] if rendering else [])
    return reading, rendering and rendered(reading.parsed.images, rendering)


def volume(values, spacing=(1, 1, 1), origin=(0, 0, 0), direction=None):
    """From values [x, y, z]."""
    image = SimpleITK.GetImageFromArray(np.ascontiguousarray(np.asarray(values).T))
    image.SetSpacing(list(map(float, spacing)))
    image.SetOrigin(list(map(float, origin)))
    image.SetDirection(np.ravel(np.eye(3) if direction is None else direction).tolist())
    return image


def saved(image, path):
    SimpleITK.WriteImage(image, path)
    return path
