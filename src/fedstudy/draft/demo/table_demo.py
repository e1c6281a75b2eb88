"""`fedstudy demo`: a study file and its data, from the table that scikit-learn ships or from generated images."""

from pathlib import Path

from fedstudy.data.imaging import require_imaging
from fedstudy.draft.demo import imaging_demos
from fedstudy.files import PARTIAL, write_new
from fedstudy.problems import Problem, StudyError

STUDY, DATA = "study.toml", "breast_cancer.csv"

_HEAD = """\
name = "Breast tumour diagnosis in four simulated hospitals"

[about]
aim = "Does training together tell malignant from benign tumours better than each hospital training alone?"
data_sources = "Wisconsin Diagnostic Breast Cancer (Wolberg, Street and Mangasarian), as shipped with scikit-learn. \
Its 569 patients come from one centre, and are dealt to hospitals at random."

[data]
kind = "table"
label = "diagnosis"
classes = ["benign", "malignant"]   # the last is the positive class

[data.columns]
"""
_SITES = f"""
[source]
path = "{DATA}"

[simulate]
sites = 4
split = "iid"   # try "label-skew" or "dirichlet" for hospitals that differ

"""
_TRAINING = """\
[model]
type = "mlp"            # a small neural network
hidden = [16, 10]       # units in each layer

[training]
rounds = 40
local_epochs = 1        # passes over a site's rows in each round
batch_size = 32
learning_rate = 0.003
keep_best = "loss"      # keep the round with the lowest validation loss
patience = 10           # stop after this many epochs with no gain

[methods]
local = {}              # each site alone
pooled = {}             # all rows in one place, as a yardstick
fedavg = {}             # federated: only the model's weights travel

[evaluation]
test = 0.2              # shares of each site's patients
validation = 0.15
repeats = 20            # each draws a new test set
metric = "auroc"        # what the verdicts are about
"""


def write_demo(folder: Path, kind: str = "table") -> list[str]:
    """Returns the names of its files. A folder that holds this very demo is left as it is."""
    if kind == "table":
        return _written(folder, _table_files())
    require_imaging()
    from fedstudy.draft.demo.generated import write_phantoms, write_tiles

    names = _written(folder, {STUDY: imaging_demos.IMAGE if kind == "image" else imaging_demos.VOLUME})
    name, write, patients = ("tiles", write_tiles, 80) if kind == "image" else ("phantoms", write_phantoms, 96)
    data = folder / name
    partial = data.with_name(data.name + PARTIAL)
    if not data.exists():
        write(partial, patients)
        partial.rename(data)
    return [*names, data.name]


def _table_files() -> dict[str, str]:
    from sklearn.datasets import load_breast_cancer

    bundle = load_breast_cancer(as_frame=True)
    table = bundle.data.rename(columns=lambda name: name.replace(" ", "_"))
    columns = "".join(f'{name} = {{ type = "number" }}\n' for name in table)
    table["diagnosis"] = bundle.target_names[bundle.target]
    return {STUDY: _HEAD + columns + _SITES + _TRAINING, DATA: table.to_csv(index=False, lineterminator="\n")}


def _written(folder: Path, files: dict[str, str]) -> list[str]:

    ours = (folder / STUDY).is_file() and (folder / STUDY).read_bytes() == files[STUDY].encode()
    if not ours and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        cause = "This holds other files, or a demo that has been edited."
        raise StudyError(Problem(str(folder), cause, "Choose a new or empty folder with --out."))
    for name, text in files.items():
        if not (folder / name).exists():
            write_new(folder / name, text)
    return list(files)
