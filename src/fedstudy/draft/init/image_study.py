"""`fedstudy init` for pictures and scans: class folders, or manifests."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from fedstudy.codes import code
from fedstudy.data.imaging import require_imaging
from fedstudy.data.imaging.cache import temporary_cache
from fedstudy.data.imaging.class_folders import PARTS
from fedstudy.data.imaging.listing import is_clutter, listed
from fedstudy.data.modalities import IMAGE, MASK, MODALITIES, PATH, PICTURES, SCANS, Modality
from fedstudy.data.readers.reader import read_source
from fedstudy.data.records import NO_LABEL, Parsed
from fedstudy.data.schema import Schema
from fedstudy.data.source import Source
from fedstudy.draft import names
from fedstudy.draft.init.class_label import label_of_folders, with_healthy_first
from fedstudy.draft.init.manifest_columns import Listed, grouping
from fedstudy.draft.init.outcome_guess import Asked, DraftedOutcome, guess_outcome
from fedstudy.draft.init.patients import guess_patient
from fedstudy.draft.toml_text import comment, entry, scoring, usual_regression
from fedstudy.draft.whole_tables import File
from fedstudy.models.imaging.device import has_gpu
from fedstudy.problems import Problem, StudyError, counted, listing

_FOR_PICTURES = """\
[preprocess]
size = {size}  # pixels a side
normalise = "network"  # "macenko" also evens out haematoxylin and eosin stains

[model]
type = "cnn"
name = "resnet18.a1_in1k"  # or another of timm's networks
weights = "pretrained"  # downloaded once; or "random", or a file
head_start = "exact"  # fit the head on the network's features first; with random weights, remove this
adapters = 0  # 8 trains and sends only small adapters, which take a learning rate of 0.001
freeze = 0  # how many of its 4 stages stay as they are

[training]
rounds = 20  # at most
local_epochs = 1
batch_size = 16
learning_rate = 0.0001
warmup = 0.1  # the share of the steps over which the rate rises
schedule = "cosine"  # and then falls
keep_best = "loss"  # keep the round with the lowest validation loss
patience = 5  # stop after this many epochs with no gain
augment = {{ preset = "basic" }}  # shifts and flips; remove it if left, right or up matters
"""
_FOR_SCANS = """\
[preprocess]
spacing = {size}  # millimetres; finer is slower
mask_margin = 0.2
size = "largest"

[model]
type = "resnet3d"
depth = 10
weights = "random"  # or "medicalnet", which is downloaded once, or a file; with those, add head_start = "exact"

[training]
rounds = 60  # at most
local_epochs = 1
batch_size = 4
learning_rate = 0.001
warmup = 0.05  # the share of the steps over which the rate rises
schedule = "cosine"  # and then falls
{weights}keep_best = "loss"  # keep the round with the lowest validation loss
patience = 10  # stop after this many epochs with no gain
augment = {{ preset = "basic" }}
"""
_REST = """
[methods]
local = {}  # each site alone
pooled = {}  # all images in one place, as a yardstick
fedavg = {}  # federated: only the model's weights travel

[evaluation]
test = 0.2  # shares of each site's patients
validation = 0.15
{scoring}

[explain]
methods = ["gradcam"]
"""
_FROZEN = """\
# This computer has no GPU, so a frozen network turns each {noun} into a row of numbers, once.
[preprocess]
embedding = "vit_small_patch14_dinov2.lvd142m"  # downloaded once; or "owner/name" on the Hugging Face Hub, or a file
{sizes}

# {title}, with a ridge penalty that is chosen from the training rows.
[model]
type = "{model}"
l2 = "auto"

[methods]
local = {{}}  # each site alone
pooled = {{}}  # all images in one place, as a yardstick
exact = {{}}  # federated: only sums travel, and the model is the pooled one
# To try fine-tuning too, which is slow without a GPU:
# fedavg = {{ model = {{ type = {network} }}, preprocess = {{ embedding = false{box} }} }}

[evaluation]
test = 0.2  # the share of each site's patients
repeats = 10
{scoring}

[explain]
methods = ["gradcam"]
"""
_PATCH = 14  # the side of the drafted frozen network's patches, in pixels
_VOXELS_ACROSS = 48  # the drafted spacing gives a typical tumour, or a scan with no mask, this many


def _side(facts: pd.DataFrame) -> float:
    return int(np.clip(facts[["width", "height"]].median().min() // 32 * 32, 32, 224))


def _spacing(facts: pd.DataFrame) -> float:
    across = (facts["millilitres"].median() * 6_000 / np.pi) ** (1 / 3) if "millilitres" in facts else 250
    return max(round(2 * across / _VOXELS_ACROSS) / 2, 1.0)


def _frozen_pictures(facts: pd.DataFrame) -> dict[str, str]:
    side = int(np.clip(round(facts[["width", "height"]].median().min() / _PATCH), 4, 16)) * _PATCH
    return {
        "sizes": f"size = {side}  # pixels a side, in steps of {_PATCH}",
        "network": '"cnn", head_start = "exact", adapters = 8',
        "box": "",
    }


def _frozen_scans(facts: pd.DataFrame) -> dict[str, str]:
    lines = [
        f"spacing = {max(_spacing(facts) / 2, 1.0)}  # millimetres",
        "mask_margin = 0.2",
        f"size = {_PATCH * (8 if 'millilitres' in facts else 16)}  # pixels a side of each slice",
        "slices = 8  # more are slower",
    ]
    return {"sizes": "\n".join(lines), "network": '"resnet3d"', "box": ', size = "largest"'}


# The settings that a study starts from with a GPU and what chooses their size, and those that it has without one.
_STARTS = {PICTURES.kind: (_FOR_PICTURES, _side, _frozen_pictures), SCANS.kind: (_FOR_SCANS, _spacing, _frozen_scans)}


@dataclass
class ImagingDraft:
    """What has been found out about a study of images, on the way to its file."""

    modality: Modality
    outcome: DraftedOutcome
    keys: dict[str, Any]  # of [data], apart from the kind and the outcome
    site_column: str | None
    remarks: list[str] = field(default_factory=list)
    source: dict[str, Any] = field(default_factory=dict)  # the keys of [source], apart from the path

    @classmethod
    def of_folders(cls, folders: Sequence[Path], site_column: str | None) -> "ImagingDraft":
        """Drafts from class folders. With a site column, the first level of folders names the sites."""
        require_imaging()
        modality = SCANS if _holds_scans(folders[0]) else PICTURES
        found = [[path.parts[bool(site_column) : -1] for path in listed(one, modality.kind).images] for one in folders]
        split = all(parts and code(parts[0]) in PARTS for own in found for parts in own)
        labels = [[parts[split] for parts in own if len(parts) > split] for own in found]
        if len(set().union(*labels)) < 2 or not all(labels):
            cause = "This does not hold two or more class folders of images."
            remedy = "Give each class a folder of its own, or name a manifest."
            raise StudyError(Problem(listing(folders), cause, remedy))
        label = label_of_folders([name for own in labels for name in own])
        draft = cls(modality, DraftedOutcome("class", label), {"split": "part"} if split else {}, site_column)
        level = "/".join("*" * (1 + split + bool(site_column))) + "/"
        named = {path.name for folder in folders for path in folder.glob(level) if not is_clutter(path.name)}
        if empty := sorted(name for name in named if code(name) not in map(code, label.levels)):
            draft.remarks.append(f"No image lies in {listing(empty)}, so the draft has no such class.")
        return draft

    @classmethod
    def of_manifests(
        cls,
        found: Listed,
        files: Sequence[File],
        label: str,
        patient: str | None,
        site_column: str | None,
        asked: Asked,
    ) -> "ImagingDraft":
        taken = {code(name) for name in (label, site_column, found.images, found.masks) if name}
        outcome = guess_outcome(label, files, {}, asked, taken)
        outcome = replace(outcome, label=with_healthy_first(outcome.label)) if outcome.kind == "class" else outcome
        taken |= {code(column.name) for column in outcome.columns}
        remarks = []
        if not patient and (guess := guess_patient(files, taken)):
            patient = None if guess.left_out else guess.name
            remarks = [f'Check "{guess.name}": {guess.left_out}.'] if guess.left_out else []
        elif not patient:  # ids that never repeat still serve opt-outs
            unused = (name for key, name in files[0].spellings.items() if key not in taken)
            patient = next((name for name in unused if names.patient_rank(name) == 2), None)
            if not patient and (patient := grouping(files[0], taken)):
                remarks = [f'Check "{patient}". It repeats, so it is taken as the patient id.']
        columns: dict[str, Any] = {one.name: {"missing": one.missing} for one in outcome.columns if one.missing}
        columns |= {PATH: {"from": found.images}} if code(found.images) not in (PATH, IMAGE) else {}
        columns |= {MASK: {"from": found.masks}} if found.masks and code(found.masks) != MASK else {}
        keys, source = {"patient": patient} if patient else {}, {"columns": columns} if columns else {}
        return cls(MODALITIES[found.kind], outcome, keys, site_column, remarks, source)

    @property
    def data(self) -> dict[str, Any]:
        return {"kind": self.modality.kind} | self.outcome.data() | self.keys

    def read(self, paths: Sequence[Path]) -> list[Parsed]:
        """Reads the images as the study will, so that a draft that would not run is never offered."""
        try:
            sources = [Source(path=str(path.absolute()), **self.source) for path in paths]
            schema = Schema.model_validate(self.data)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ").rstrip(".")
            raise StudyError(Problem(str(first["loc"][0]), f"{cause}.", "Mend it, and draft again.")) from None
        with temporary_cache() as cache:
            readings = [read_source(schema, source, self.site_column, (), cache) for source in sources]
        self.remarks += [remark for reading in readings for remark in reading.remarks]
        checks, what = " ".join(self.outcome.label.checks), "classes" if self.outcome.label.levels else "outcome"
        self.remarks += [f"Check the {what}. {checks}"] * bool(checks)
        if readings[0].parsed.ids is None:
            # Every shell takes double quotes, and cmd.exe takes no others.
            self.remarks.append(
                "Each image is taken to be of another patient. If some share one, results will flatter: give "
                r'--patient-pattern, such as "^P\d+", or a manifest with --patient.'
            )
        return [reading.parsed.take(reading.parsed.labels != NO_LABEL) for reading in readings]

    def text(self, parsed: Sequence[Parsed], places: Sequence[str]) -> str:
        """Returns the study file. `places` are the lines that say where the data is, and which site has what."""
        images = [image for own in parsed if own.images is not None for image in own.images.tolist()]
        facts = pd.DataFrame([image.entry.facts for image in images if not image.entry.reason])
        settings, sized, frozen = _STARTS[self.modality.kind]
        notes = {"classes": " ".join(self.outcome.label.checks)}
        by_class = self.outcome.kind == "class"
        aim = "Classifying" if by_class else f"Predicting {self.outcome.label.name} from"
        lines = [
            comment(f"Drafted from {counted(len(images), 'image')}."),
            entry("name", f"{aim} {self.modality.noun}s"),
            "\n[data]",
            *(entry(name, value, notes.get(name, "")) for name, value in self.data.items()),
            *places,
        ]
        if not has_gpu():
            title, model = usual_regression(self.outcome.kind)
            own = {"noun": self.modality.noun, "scoring": scoring(self.outcome.kind, self.outcome.horizon)}
            return "\n".join(lines) + "\n\n" + _FROZEN.format(title=title, model=model, **own, **frozen(facts))
        settings = settings.format(size=sized(facts), weights="class_weights = true\n" * by_class)
        rest = _REST.replace("{scoring}", scoring(self.outcome.kind, self.outcome.horizon))
        return "\n".join(lines) + "\n\n" + settings + rest


def _holds_scans(folder: Path) -> bool:
    """Says whether a folder holds scans. DICOM files are taken for pictures, unless other scans lie among them."""
    return any((folder / path).is_file() for path in listed(folder, "volume").images)
