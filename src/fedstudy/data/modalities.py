"""What differs between tables, pictures and scans, so that no other code has to ask which of them a study has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Kind = Literal["table", "image", "volume"]
Explanation = Literal["importance", "shap", "lime", "gradcam", "hirescam"]
Preset = Literal["basic", "histology", "hed-light", "hed-strong", "strong", "extended"]

LARGEST = "largest"  # as a scan's size: the box that holds every training scan
FILE_COLUMNS = PATH, IMAGE, MASK = "path", "image", "mask"
UNREADABLE = "unreadable"
# Why an image is left out, in the words of the patient flow.
REASONS = {
    UNREADABLE: "Unreadable file",
    "not_one_scan": "Not one 3D scan",
    "empty_mask": "Empty mask",
    "mask_elsewhere": "Mask outside its scan",
}
_IMAGING_LIBRARIES = ("monai", "pillow", "pydicom", "simpleitk", "timm")


@dataclass(frozen=True)
class Modality:
    """One value of `data.kind`: its words, and the settings that apply to it."""

    kind: Kind
    title: str  # names the kind in a message about a key
    explanations: tuple[Explanation, ...]  # the first is the default
    preprocess_keys: tuple[str, ...]
    image: str = ""  # the word for what a record holds besides its columns, if anything
    plural: str = "records"
    columns_predict: bool = True  # if not, columns only describe the patients, unless an arm's `predictors` has them
    data_defaults: Mapping[str, Any] = field(default_factory=dict)
    preprocess_defaults: Mapping[str, Any] = field(default_factory=dict)
    sides: int = 0  # how many numbers `preprocess.size` holds
    normalisations: tuple[str, ...] = ()
    augmentations: tuple[Preset, ...] = ()
    unused_keys: tuple[str, ...] = ()  # of [source] and [simulate]
    file_columns: tuple[str, ...] = ()  # the columns of a source that name files
    exclusions: tuple[str, ...] = ()  # the reader's own reasons to leave a record out
    libraries: tuple[str, ...] = ()  # whose versions can change the results
    gallery: Literal["samples", "slices"] | None = None  # how a site shows its records to its own staff
    few_records: bool = False  # studies are so small that each site's and each trial's records are worth showing
    checklist: Literal["TRIPOD+AI", "CLAIM"] = "TRIPOD+AI"

    @property
    def noun(self) -> str:
        """The word for one record."""
        return self.image or "record"

    def with_defaults(self, preprocess: Mapping[str, Any]) -> dict[str, Any]:
        """Fills in the keys that [preprocess] leaves out. One number for a scan's size is the side of a cube."""
        settings = {**self.preprocess_defaults, **{key: one for key, one in preprocess.items() if one is not None}}
        if self.sides > 1 and isinstance(settings["size"], int):
            settings["size"] = [settings["size"]] * self.sides
        return settings

    def size_fault(self, size: object) -> tuple[str, str] | None:
        """Returns the cause and the remedy if `preprocess.size` has the wrong number of sides."""
        if self.sides == 1 and not isinstance(size, int):
            return "Pictures are resized to a square.", "Give its side, such as 224."
        if self.sides > 1 and isinstance(size, list) and len(size) != self.sides:
            return "A scan has three sides.", f'Give [x, y, z] in voxels, or "{LARGEST}".'
        return None


def _imaging(preprocess: Mapping[str, Any], **own: Any) -> Modality:
    preprocess = {**preprocess, "embedding": None, "predictors": "image"}
    return Modality(
        preprocess_keys=tuple(preprocess),
        preprocess_defaults=preprocess,
        columns_predict=False,
        # No two patients have the same pixels, and a copy among the test images would flatter the results.
        data_defaults={"label": "label", "columns": {}, "drop_duplicates": True},
        file_columns=FILE_COLUMNS,
        exclusions=tuple(REASONS),
        libraries=_IMAGING_LIBRARIES,
        checklist="CLAIM",
        **own,
    )


TABLES = Modality(
    kind="table",
    title="tables",
    explanations=("importance", "shap"),
    preprocess_keys=("impute", "imputations", "encode", "scale", "smoothing", "outliers", "drop_correlated"),
    unused_keys=("patient_pattern", "skip_unreadable", "microns_per_pixel", "histogram_shift"),
)
PICTURES = _imaging(
    {"size": 224, "normalise": "network", "window": None, "copies": None},
    kind="image",
    title="2D images",
    image="picture",
    plural="images",
    explanations=("gradcam", "hirescam", "lime"),
    sides=1,
    normalisations=("network", "macenko", "reinhard", "standard", "none"),
    augmentations=("basic", "histology", "hed-light", "hed-strong"),
    gallery="samples",
)
SCANS = _imaging(
    {
        "spacing": [1.0] * 3,
        "mask_margin": 0.2,
        "size": LARGEST,
        "normalise": "standard",
        "window": None,
        "slices": None,
    },
    kind="volume",
    title="3D scans",
    image="scan",
    plural="scans",
    explanations=("gradcam", "hirescam"),
    sides=3,
    normalisations=("standard", "none"),
    augmentations=("basic", "strong", "extended"),
    gallery="slices",
    few_records=True,
)
MODALITIES: Mapping[str, Modality] = {one.kind: one for one in (TABLES, PICTURES, SCANS)}
