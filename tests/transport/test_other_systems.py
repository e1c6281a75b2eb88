import sys

import pytest

from fedstudy import transport
from fedstudy.problems import StudyError


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_a_hub_and_a_site_say_that_they_need_linux(network, tmp_path, monkeypatch, system):
    kit = transport.read_hub(network.folder).kit("north").folder
    monkeypatch.setattr(sys, "platform", system)
    for command in (
        lambda: transport.init(tmp_path / "new", "localhost", 8002, ["north"]),
        lambda: transport.serve_hub(network.folder),
        lambda: transport.status(network.folder),
        lambda: transport.serve_site(kit, lambda request, cancelled: request),
        lambda: transport.connect(network.folder, ["north"], wait=0).__enter__(),
    ):
        with pytest.raises(StudyError, match="needs Linux"):
            command()
    assert not (tmp_path / "new").exists()
