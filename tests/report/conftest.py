import warnings

import pytest
from studies import COLUMNS, patients, write_study

import fedstudy


@pytest.fixture(scope="session")
def usual(tmp_path_factory):
    """Three hospitals, and a fourth with three patients and no case."""
    folder, table = tmp_path_factory.mktemp("usual"), patients({"north": 300, "south": 200, "west": 150, "tiny": 3})
    table.loc[table["hospital"] == "tiny", "outcome"] = "no"
    table.loc[:4, "outcome"] = None
    study = write_study(
        folder,
        table,
        data={"columns": COLUMNS | {"age": {"type": "number", "range": [40, 110], "unit": "years"}}},
        methods={"majority": {}, "local": {}, "pooled": {}, "transfer": {}, "fedavg": {}},
        training={"rounds": 10},
        evaluation={"repeats": 6, "validation": 0.2, "classic_tests": True},
        about={"aim": "To find out.", "ethics_approval": "Not needed."},
    )
    return fedstudy.run(study, folder / "out")


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """Names that HTML, XML, matplotlib or a narrow window could trip on."""
    folder, classes = tmp_path_factory.mktemp("hostile"), ["<i>no", "$yes^$", "_third"]
    sites = ["<script>document.title='run'</script>", "北京协和医院", "$x^$ & \x07", "Infirmary" * 7]
    table = patients(dict.fromkeys(sites, 60), classes=classes).rename(columns={"sex": "<u>sex"})
    table["<u>sex"] = table["<u>sex"].replace({"f": "<s>f"})
    study = write_study(
        folder,
        table,
        name="</title><img src=x> " + "long" * 30,
        data={
            "classes": classes,
            "columns": {"age": {"type": "number"}, "<u>sex": {"type": "category", "levels": ["<s>f", "m"]}},
        },
        methods={"_alone": {"type": "local"}, "$\\bad$": {"type": "fedavg"}, '"><em>联邦': {"type": "fedprox"}},
        about={"<q>aim": "<a href='x'>{{ 7 * 7 }}</a>"},
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return fedstudy.run(study, folder / "out")


@pytest.fixture
def run(tmp_path):
    return lambda table=None, **changes: fedstudy.run(write_study(tmp_path, table, **changes), tmp_path / "out")
