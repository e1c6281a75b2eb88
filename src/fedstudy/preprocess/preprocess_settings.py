"""The settings of [preprocess], and their words for a paper's methods."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, field_serializer, field_validator

from fedstudy.data.cohort.outliers import Detector
from fedstudy.data.imaging.originals import Rendering
from fedstudy.data.imaging.pictures.stains import NORMALISERS
from fedstudy.data.modalities import LARGEST, Preset
from fedstudy.data.schema import Schema
from fedstudy.preprocess.images.augment import Copy
from fedstudy.preprocess.images.network_pin import NetworkPin, network_name
from fedstudy.problems import Problem, counted, listing
from fedstudy.settings import Settings

MAX_SIDE = 1_024  # pixels or voxels
SLICES, SLICE_SIDE = 16, 224  # what a 2D network is shown of a scan, unless the study says otherwise
DECLARED = {"impute": "declared", "scale": "declared"}  # the defaults under differential privacy

_GAPS = {
    "median": "Missing numbers were filled with the median of the training rows, and categories with their commonest "
    "level there, or their median if they are ordered.",
    "mean": "Missing numbers were filled with the mean of the training rows, and categories with their commonest "
    "level there.",
    "declared": "Missing values were filled from the columns’ declared ranges and levels, with no look at the data.",
    "none": "Missing values were not imputed.",
    "multiple": "Missing values were imputed by chained equations, fitted on the training rows. In every row that was "
    "scored, a gap was filled with its expected value given the row’s other predictors, and never from its outcome.",
}
_ENCODING = {
    "onehot": "Categories were one-hot encoded",
    "ordinal": "Categories were coded by the order of their levels",
    "target": "Categories were target-encoded, by cross-fitting within the training rows",
}
_SCALING = {
    "standard": "numbers were standardised by the training rows",
    "minmax": "numbers were scaled from 0 to 1",
    "declared": "numbers were scaled by their declared ranges",
    "none": "numbers were not scaled",
}
_INTENSITIES = {
    "network": "normalised by the network’s own channel means and SDs",
    "macenko": "stain-normalised by Macenko’s method",
    "reinhard": "colour-normalised by Reinhard’s method",
    "standard": "standardised one by one",
    "none": "scaled from 0 to 1",
}
_DETECTORS = {"iqr": "the interquartile range", "zscore": "z-scores", "density": "density"}


class Preprocess(Settings):
    """The keys from `size` on are for images. An arm sets `normalise` if it is shown images, and only then."""

    impute: Literal["median", "mean", "declared", "none", "multiple"] = "median"
    imputations: Annotated[int, Field(ge=2, le=200)] = 20
    encode: Literal["onehot", "target", "ordinal"] = "onehot"
    scale: Literal["standard", "minmax", "declared", "none"] = "standard"
    smoothing: Annotated[float, Field(gt=0)] = 10.0  # rows' worth of the prior in each level's target code
    outliers: list[Detector] = []
    drop_correlated: Annotated[float, Field(gt=0, le=1)] | None = None
    size: int | list[int] | Literal["largest"] | None = None
    normalise: Literal["network", "macenko", "reinhard", "standard", "none"] | None = None
    window: list[float] | None = None
    spacing: list[float] | None = None  # millimetres
    mask_margin: Annotated[float, Field(ge=0, le=10)] | None = None
    embedding: Annotated[str, Field(min_length=1, max_length=4_096)] | None = None
    slices: Annotated[int, Field(ge=1, le=MAX_SIDE)] | None = None
    copies: Annotated[list[Preset], Field(max_length=20)] | None = None
    predictors: Literal["image", "columns", "both"] | None = None
    network: NetworkPin | None = None  # loading fills it in from [networks]

    @field_serializer("embedding", when_used="json")
    def _without_its_folder(self, embedding: str | None) -> str | None:
        """The study's hash must be the same everywhere."""
        return embedding and network_name(embedding)

    @field_validator("size", mode="before")
    @classmethod
    def _sides(cls, given: Any) -> Any:
        sides = given if isinstance(given, list) else [given]
        if given in (None, LARGEST) or all(type(side) is int and 8 <= side <= MAX_SIDE for side in sides):
            return given
        raise ValueError(
            f'This is not a size. Give sides from 8 to {MAX_SIDE:,} as whole numbers, or for scans "largest".'
        )

    @field_validator("spacing", mode="before")
    @classmethod
    def _by_axis(cls, given: Any) -> Any:
        each = given if isinstance(given, list) else [given] * 3
        if given is None or (len(each) == 3 and all(type(one) in (int, float) and 0.01 <= one <= 100 for one in each)):
            return given and each
        raise ValueError("This is not a spacing. Give millimetres from 0.01 to 100, as one number or as [x, y, z].")

    @field_validator("window")
    @classmethod
    def _rises(cls, window: list[float] | None) -> list[float] | None:
        if window is not None and (len(window) != 2 or window[0] >= window[1]):
            raise ValueError("This is not a window. Write [the value that is black, the one that is white].")
        return window

    @field_validator("outliers", "copies", mode="before")
    @classmethod
    def _none_one_or_several(cls, given: Any) -> Any:
        return [] if given is False else [given] if isinstance(given, str) else given

    def rendering(self) -> Rendering:
        window = tuple(self.window) if self.window else None
        if self.spacing:
            return Rendering(window, spacing=tuple(self.spacing), mask_margin=self.mask_margin or 0.0)
        stains = self.normalise if self.normalise in NORMALISERS else None
        return Rendering(window, self.size if isinstance(self.size, int) else 0, stains)

    @property
    def shows_image(self) -> bool:
        return self.normalise is not None

    @property
    def shows_columns(self) -> bool:
        return not self.shows_image or self.predictors == "both"

    @property
    def side(self) -> int:
        """The side of the square that a 2D network is shown: a picture, or a scan's slice."""
        return self.size if isinstance(self.size, int) else self.size[0] if isinstance(self.size, list) else SLICE_SIDE

    @property
    def each_copy(self) -> list[Copy]:
        presets = self.copies or []
        return [Copy(preset, presets[:at].count(preset)) for at, preset in enumerate(presets)]

    @property
    def is_declared(self) -> bool:
        """Whether no input rests on a statistic of the rows."""
        return self.impute == self.scale == "declared" and self.encode != "target" and not self.drop_correlated

    @property
    def uses_channel_statistics(self) -> bool:
        """Whether pictures are standardised by channel means and SDs that the network holds."""
        return self.normalise not in (None, "standard", "none")

    @property
    def imputes_by_models(self) -> bool:
        return self.impute == "multiple"

    @property
    def finds_medians(self) -> bool:
        """Multiple imputation falls back on them, and so equals the default wherever it has nothing to do."""
        return self.impute in ("median", "multiple")

    def idle_keys(self) -> set[str]:
        """Returns the keys that have no effect beside the others, which a table of settings leaves out."""
        idle = {"smoothing": self.encode != "target", "imputations": not self.imputes_by_models}
        idle |= {"network": True, "slices": bool(self.network and self.network.sees_volumes)}
        return {key for key, is_idle in idle.items() if is_idle}

    def describe_gaps(self) -> str:
        """Returns the sentence on missing values for a paper's methods. Images have none."""
        return _GAPS[self.impute] if self.shows_columns else ""

    def describe(self, schema: Schema) -> str:
        """Returns the sentences on everything but missing values for a paper's methods."""
        texts = [self._describe_images(_INTENSITIES[self.normalise])] if self.normalise else []
        texts += [self._describe_embedding()] if self.embedding else []
        return " ".join(texts + [self._describe_columns(schema)] * self.shows_columns)

    def _describe_columns(self, schema: Schema) -> str:
        scaling = _SCALING[self.scale]
        texts = [f"{_ENCODING[self.encode]}, and {scaling}." if schema.categories else f"The {scaling}."]
        if self.outliers:
            texts.append(f"Outliers by {listing([_DETECTORS[one] for one in self.outliers])} were not trained on.")
        if self.drop_correlated:
            texts.append(f"Of two columns correlated at {self.drop_correlated:g} or more, the later was dropped.")
        return " ".join(texts)

    def _describe_images(self, intensities: str) -> str:
        window = f"windowed from {self.window[0]:g} to {self.window[1]:g}, " if self.window else ""
        if not self.spacing:
            return f"Pictures were {window}resized to {self.size} × {self.size} pixels and {intensities}."
        box = f"{_times(self.size)} voxels" if isinstance(self.size, list) else "the size of the largest"
        padded = not self.embedding or (isinstance(self.size, list) and not self._sliced)
        last = f" and padded to {box}" * padded
        return (
            f"Scans were reoriented, resampled to {_times(self.spacing)} mm, cropped to any mask after growing it by "
            f"{self.mask_margin:.0%} of its radius, {window}{'and ' * (not last)}{intensities}{last}."
        )

    @property
    def _sliced(self) -> bool:
        return bool(self.spacing and self.embedding and not (self.network and self.network.sees_volumes))

    def describe_network(self) -> str:
        """Returns a sentence on the frozen network, or "" if there is none."""
        if not self.embedding:
            return ""
        pin, name = self.network, network_name(self.embedding)
        network = f"The pretrained network {name}" + (f" (SHA-256 {pin.sha256[:12]})" if pin else "")
        features = f"{pin.features:,} features" if pin else "features"
        return f"{network}, which was not trained further, turned each image into {features}."

    def _describe_embedding(self) -> str:
        texts = [self.describe_network()]
        if self._sliced:
            texts.append(
                f"These were the mean over {self.slices} axial slices of {self.side} × {self.side} pixels, each at the "
                "middle of an equal share of the mask, or of the tissue where there was no mask."
            )
        if self.copies:
            presets = listing([f"“{preset}”" for preset in dict.fromkeys(self.copies)])
            copies = counted(len(self.copies), "augmented copy", "augmented copies")
            texts.append(f"The model also learnt from {copies} of each training picture, by {presets}.")
        by = "within each image, with no look at others" if self.scale == "declared" else "by the training rows"
        texts.append(f"The features were standardised {by}.")
        if self.shows_columns:
            texts.append("They were then divided by the root of their number, so that they weighed as one column.")
        return " ".join(texts)

    def describe_rounding(self) -> tuple[str, str]:
        """Returns what to add to `describe_gaps` and to `describe` where the disclosure rules round statistics."""
        median = "A number’s median was a round number near it, and no patient’s own value."
        bounds = "Without a declared range, the bounds for that were round numbers near the ends of the training rows."
        if not self.shows_columns:
            return "", ""
        return median * (self.impute == "median"), bounds * (self.scale == "minmax")

    def dp_problems(self) -> Iterator[Problem]:
        """Yields each setting through which a record would reach a model without noise."""
        if self.size == LARGEST and not self.embedding:
            yield uncovered("preprocess.size", "This is the size of one patient's tumour", "Give [x, y, z] in voxels.")
        if not (self.shows_columns or self.embedding):
            return
        for key, value in DECLARED.items():
            if getattr(self, key) != value and (self.shows_columns or key == "scale"):
                cause = "Under privacy.dp, gaps are filled and inputs scaled by the declared ranges, not by the rows."
                yield Problem(f"preprocess.{key}", cause, f'Remove it, or set it to "{value}".')
        if self.encode == "target":
            yield uncovered("preprocess.encode", "Target codes are counts of cases", 'Use "onehot" or "ordinal".')
        if self.outliers:
            remedy = "Remove it, and narrow the columns' ranges."
            yield uncovered("preprocess.outliers", "Whether a row is left out depends on the other rows", remedy)
        if self.drop_correlated:
            remedy = "Remove it, and leave such columns out of [data.columns]."
            yield uncovered("preprocess.drop_correlated", "This chooses columns by exact correlations", remedy)


def uncovered(key: str, what: str, remedy: str = "Remove it.") -> Problem:
    """Returns the refusal of a setting through which a record would reach a model without noise."""
    return Problem(key, f"{what}, which privacy.dp cannot cover.", remedy)


def _times(sides: Sequence[float]) -> str:
    return " × ".join(f"{side:g}" for side in sides)
