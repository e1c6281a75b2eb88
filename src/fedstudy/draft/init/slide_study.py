"""`fedstudy init` for whole slides, and the advice to pool a patient's pictures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedstudy.codes import code
from fedstudy.data.imaging import require_imaging, require_slides
from fedstudy.data.imaging.listing import is_slide, listed
from fedstudy.data.imaging.locating import located
from fedstudy.data.imaging.pooled_records import pooled
from fedstudy.data.imaging.slides.tiling import ENLARGEMENT, Tiling
from fedstudy.data.records import Parsed
from fedstudy.data.schema import BY_PATIENT, Schema
from fedstudy.draft.init.image_study import ImagingDraft
from fedstudy.draft.toml_text import comment, entry, scoring, usual_regression
from fedstudy.draft.whole_tables import File
from fedstudy.problems import StudyError, counted

_RESOLUTIONS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
_SAMPLE = 20
_SETTINGS = """\
# A frozen network turns each tile into a row of numbers, once.
[preprocess]
embedding = "vit_small_patch14_dinov2.lvd142m"  # downloaded once; a network for pathology will do better
size = 224

# It learns which tiles matter.
[model]
type = "attention"

[training]
rounds = 60  # at most
local_epochs = 1
batch_size = 8
weight_decay = 0.01
keep_best = "loss"  # keep the round with the lowest validation loss
patience = 15  # stop after this many epochs with no gain

[methods]
local = {{}}  # each site alone
pooled = {{}}  # all slides in one place, as a yardstick
fedavg = {{}}  # federated: only the model's weights travel
mean = {{ type = "exact", model = {{ type = "{regression}", l2 = "auto" }} }}  # federated, on the mean of the tiles

[evaluation]
test = 0.2  # shares of each site's patients
validation = 0.15
repeats = 5
{scoring}
"""
_NOTES = {"slides": "each site cuts its slides into tiles", "pool": "all of a patient's slides get one prediction"}


@dataclass
class SlideDraft(ImagingDraft):
    def read(self, paths: Sequence[Path]) -> list[Parsed]:
        # One tile shows that a slide can be used, and all of them would take as long as the study.
        quick = replace(self, keys=self.keys | {"slides": self.keys["slides"] | {"most_tiles": 1}})
        parsed = ImagingDraft.read(quick, paths)
        self.keys |= {"pool": BY_PATIENT} if can_pool(self, parsed) else {}
        return parsed

    def text(self, parsed: Sequence[Parsed], places: Sequence[str]) -> str:
        outcome, notes = self.outcome, _NOTES | {"classes": " ".join(self.outcome.label.checks)}
        aim = "Classifying" if outcome.kind == "class" else f"Predicting {outcome.label.name} from"
        lines = [
            comment(f"Drafted from {counted(sum(len(own.labels) for own in parsed), 'whole slide')}."),
            entry("name", f"{aim} whole slides"),
            "\n[data]",
            *(entry(name, value, notes.get(name, "")) for name, value in self.data.items()),
            *places,
        ]
        own = {"regression": usual_regression(outcome.kind)[1], "scoring": scoring(outcome.kind, outcome.horizon)}
        return "\n".join(lines) + "\n\n" + _SETTINGS.format(**own)


def can_pool(draft: ImagingDraft, parsed: Sequence[Parsed]) -> bool:
    """Says whether some patient has several images, and every patient has one outcome."""
    if any(own.ids is None for own in parsed):
        return False
    schema = Schema.model_validate(draft.data | {"pool": BY_PATIENT})
    try:
        return sum(len(own.labels) - len(pooled(own, schema, "")[0].labels) for own in parsed) > 0
    except StudyError:
        return False


def in_folders(folders: Sequence[Path]) -> list[Path]:
    return [folder / path for folder in folders for path in listed(folder, "image", slides=True).images]


def in_manifests(manifests: Sequence[Path], files: Sequence[File], column: str) -> list[Path]:
    each = ((path.parent, file.columns.get(code(column))) for path, file in zip(manifests, files, strict=True))
    return [
        path for root, seen in each if seen for path in located(root, [*filter(None, seen.cells.texts.to_pylist())])
    ]


def with_any_slides(draft: ImagingDraft, paths: Sequence[Path]) -> ImagingDraft:
    """Returns a draft for whole slides if these files are such, at the finest usual resolution that all can give."""
    require_imaging()
    if not any(map(is_slide, paths[:_SAMPLE])):
        return draft
    require_slides()
    from fedstudy.data.imaging.slides.slide_files import resolution_of

    coarsest = max(filter(None, map(resolution_of, paths)), default=0)
    microns = next(one for one in _RESOLUTIONS if ENLARGEMENT * one >= coarsest)
    tiling = Tiling(microns_per_pixel=microns).model_dump(exclude={"leave_out_ink"})
    draft.keys |= {"slides": tiling}
    return SlideDraft(**vars(draft))
