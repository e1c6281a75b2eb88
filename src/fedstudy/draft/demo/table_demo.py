"""`fedstudy demo`: writes a study file and its generated data."""

from pathlib import Path

from fedstudy.data.imaging import require_imaging
from fedstudy.draft.demo import imaging_demos
from fedstudy.draft.demo.generated_patients import FINDINGS, MEASUREMENTS, stays
from fedstudy.files import PARTIAL, write_new
from fedstudy.problems import Problem, StudyError

STUDY, DATA = "study.toml", "intensive_care.csv"

_TABLE = """\
name = "Death after intensive care in four generated hospitals"

[about]
aim = "Does training together predict death in hospital better than each hospital training alone?"
data_sources = "Generated. No patient is real, and the odds ratios are invented. The hospitals differ in size and in \
their patients' ages, and share one true model, in which vital signs are dangerous when high and when low."

[data]
label = "died"
classes = ["no", "yes"]   # the last is the positive class

[data.columns]
age = {{ type = "number", unit = "years" }}
{columns}

[source]
path = "{data}"

[simulate]
by = "hospital"           # the column that says where each patient was treated

[model]
type = "mlp"              # a small neural network
hidden = [32]             # units in each layer

[training]
rounds = 30
local_epochs = 1          # passes over a site's rows in each round
batch_size = 32
learning_rate = 0.01
keep_best = "loss"        # keep the round with the lowest validation loss

[methods]
local = {{}}                # each hospital alone
pooled = {{}}               # all rows in one place, as a yardstick
fedavg = {{}}               # together: only the model's weights travel

[evaluation]
test = 0.2                # shares of each hospital's patients
validation = 0.15
repeats = 10              # each draws a new test set
metric = "auroc"          # what the verdicts are about
"""


def write_demo(folder: Path, kind: str = "table") -> list[str]:
    """Writes a demo and returns the names of its files. A folder that holds this very demo is left as it is."""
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
    columns = [f'{name} = {{ type = "number", unit = "{one.unit}" }}' for name, one in MEASUREMENTS.items()]
    columns += [f'{name} = {{ type = "category", levels = ["no", "yes"] }}' for name in FINDINGS]
    study = _TABLE.format(columns="\n".join(columns), data=DATA)
    return {STUDY: study, DATA: stays().to_csv(index=False, lineterminator="\n")}


def _written(folder: Path, files: dict[str, str]) -> list[str]:
    ours = (folder / STUDY).is_file() and (folder / STUDY).read_bytes() == files[STUDY].encode()
    if not ours and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        cause = "This holds other files, or a demo that has been edited."
        raise StudyError(Problem(str(folder), cause, "Choose a new or empty folder with --out."))
    for name, text in files.items():
        if not (folder / name).exists():
            write_new(folder / name, text)
    return list(files)
