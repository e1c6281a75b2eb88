"""Plug-ins are installed into temporary folders, and never into the environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fedstudy import plugins

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.fixture(scope="session")
def example(tmp_path_factory):
    """The folder into which pip has installed the example package."""
    target = tmp_path_factory.mktemp("example")
    options = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    subprocess.run([sys.executable, "-m", "pip", "install", *options, "--target", target, EXAMPLE], check=True)
    return target


@pytest.fixture(scope="session")
def upgraded(example, tmp_path_factory):
    """The same, as version 1.1."""
    target = shutil.copytree(example, tmp_path_factory.mktemp("upgraded"), dirs_exist_ok=True)
    metadata = target / "fedstudy_example-1.0.dist-info" / "METADATA"
    metadata.write_text(metadata.read_text(encoding="utf-8").replace("Version: 1.0", "Version: 1.1"), encoding="utf-8")
    metadata.parent.rename(target / "fedstudy_example-1.1.dist-info")
    return target


@pytest.fixture
def start(monkeypatch):
    """start(FOLDER, ...) goes on as a program would that had just started, with only these plug-ins installed."""
    usual = list(sys.path)

    def start(*folders):
        monkeypatch.setattr(sys, "path", [*map(str, folders), *usual])
        monkeypatch.setattr(plugins, "_imported", {})
        for name in [name for name in sys.modules if name.startswith(("fedstudy_example", "plugin_"))]:
            del sys.modules[name]

    yield start
    start()


@pytest.fixture
def package(tmp_path):
    """package(NAME, CODE, models={...}) lays out an installed package of one module, and returns its folder."""

    def package(name, code, **groups):
        folder = tmp_path / name
        (folder / f"{name}-2.0.dist-info").mkdir(parents=True)
        (folder / f"{name}.py").write_text(code)
        (folder / f"{name}-2.0.dist-info/METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 2.0\n")
        each = (
            f"[fedstudy.{group}]\n" + "".join(f"{key} = {name}:{target}\n" for key, target in entries.items())
            for group, entries in groups.items()
        )
        (folder / f"{name}-2.0.dist-info/entry_points.txt").write_text("".join(each))
        return folder

    return package
