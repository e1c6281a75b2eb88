"""What an update shows of a picture is hard to solve for. That the picture changes nothing is easy to see."""

import numpy as np
import pytest
from consortium import Consortium
from images import tile_study
from PIL import Image
from studies import NO_RULES, arm

from fedstudy.models.imaging.cnn import Cnn
from fedstudy.study.catalogue import METHODS

ARMS = {
    name: {key: value for key, value in arm(name).items() if key != "model"}
    for name, method in METHODS.items()
    if issubclass(Cnn, method.needs) and method.role in ("federated", "transfer")
}
assert {"fedavg", "transfer", "incremental", "ensemble"} <= set(ARMS)


@pytest.fixture(scope="module")
def models(tmp_path_factory, guarded):
    """Of two sites, before and after another picture takes the place of one site's only case."""
    folder, rng, found = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0), []

    def draw(site, label, number):
        (folder / site / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            folder / site / label / f"P{number}.png"
        )

    for site, brown in (("north", 12), ("south", 1)):
        for number in range(24):
            draw(site, "brown" if number < brown else "blue", number)
    sites = {site: {"path": site} for site in ("north", "south")}
    study = tile_study(
        folder,
        patients=0,
        source={"path": None},
        simulate=None,
        sites=sites,
        methods=ARMS,
        evaluation={"validation": 0.25},
        privacy=None if guarded else NO_RULES,
    )
    for work in ("before", "after"):
        consortium = Consortium(study, work=work)
        assert (consortium.training_rows("south").labels == 1).sum() == 1
        found.append(consortium.fitted_bytes())
        draw("south", "brown", 0)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", ARMS)
def test_a_sites_only_case_moves_no_model_that_leaves(models, guarded, name):
    before, after = ({key: model for key, model in each.items() if key[0] == name} for each in models)
    assert before and (before == after) == guarded
