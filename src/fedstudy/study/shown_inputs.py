"""Settles what one arm's model is shown: a table's columns, images, their embedding, or images with columns."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from fedstudy.data.modalities import TABLES, Modality
from fedstudy.data.schema import Schema
from fedstudy.models.imaging.image_network import ImageNetwork
from fedstudy.models.model import Model
from fedstudy.preprocess.images.network_pin import NetworkPin, network_name
from fedstudy.preprocess.preprocess_settings import DECLARED, SLICES, Preprocess
from fedstudy.problems import Problem, listing
from fedstudy.study.loading.findings import Findings, Table


def named_networks(document: Table, findings: Findings) -> dict[str, NetworkPin]:
    """Returns the pins of [networks], by the network's name."""
    tables = findings.table("networks", document.get("networks", {}))
    each = {name: findings.settle(NetworkPin, f"networks.{name}", table) for name, table in tables.items()}
    return {name: pin for name, pin in each.items() if pin}


@dataclass(frozen=True)
class Shown:
    """One arm's [preprocess] as it is written. Arms share that table, so each takes the keys for what it is shown."""

    data: Modality
    given: dict[str, Any]
    written: Collection[str] = ()  # the keys that the study sets for any arm

    @property
    def compares(self) -> bool:
        """Whether another arm may be shown columns, and so need their keys."""
        return "predictors" in self.written

    @property
    def embeds(self) -> bool:
        return "embedding" in self.written

    @property
    def columns_only(self) -> bool:
        return self.data.columns_predict or self.given.get("predictors") == "columns"

    @property
    def columns(self) -> bool:
        return self.columns_only or self.given.get("predictors") == "both"

    @property
    def embedding(self) -> str | None:
        return None if self.columns_only else self.given.get("embedding")

    @property
    def fed(self) -> Modality:
        """The kind of data that its model must take."""
        return TABLES if self.columns_only or self.embedding else self.data

    @property
    def allowed(self) -> tuple[str, ...]:
        """The keys that may be written."""
        more = TABLES.preprocess_keys if self.compares else ("scale",) * self.embeds
        return tuple(dict.fromkeys((*self.data.preprocess_keys, *more)))

    def without_model(self) -> "Shown":
        """Returns what is left for a method whose fixed model looks at nothing."""
        kept = {key: value for key, value in self.given.items() if key not in ("embedding", "predictors", "copies")}
        return Shown(self.data, kept, self.written)

    def settings(self, usual: dict[str, Any], declared: bool, pins: dict[str, NetworkPin]) -> Preprocess:
        """Fills in the defaults, after the model's `usual` ones. `declared` asks for those of differential privacy."""
        usual = usual | (DECLARED if declared and (self.columns or self.embedding) else {})
        whole = usual | self.data.with_defaults(self.given)
        if self.data.columns_predict:
            return Preprocess.model_validate(whole)
        keys = {"predictors", *(() if self.columns_only else self.data.preprocess_keys)}
        by_row = self.embedding and whole.get("scale") == DECLARED["scale"]
        keys |= {*TABLES.preprocess_keys} if self.columns else {"scale"} if by_row else set()
        own = {key: value for key, value in whole.items() if key in keys}
        if self.embedding:
            own |= {"network": pins.get(network_name(self.embedding))}
        if "slices" in own:
            own["slices"] = (own["slices"] or SLICES) if self.embedding else None
        if "copies" in own:
            own["copies"] = (own["copies"] or None) if self.embedding else None
        return Preprocess.model_validate(own)

    def problems(self, model: Model, schema: Schema) -> Iterator[Problem]:
        """Yields why an image study's arm cannot be shown this, by keys that are relative to the arm."""
        if model.takes_bags and not (self.embedding and schema.has_bags):
            cause = f"{model.type} weighs the embeddings of a record's several images, and this arm has none."
            remedy = "Set preprocess.embedding, and data.pool or data.slides. Or use the model mlp."
            yield Problem("model.type", cause, remedy)
            return
        if self.data.columns_predict:
            return
        takes_rows = model.takes == TABLES.kind
        if self.columns and not schema.columns:
            yield Problem("preprocess.predictors", "The study has no columns.", "List them under [data.columns].")
        elif self.columns_only and not takes_rows:
            remedy = 'Give this arm a model for tables, such as model = { type = "logistic" }.'
            yield Problem("preprocess.predictors", f"{model.type} needs an image.", remedy)
        elif self.embedding and not takes_rows:
            cause = f"An embedding is for the models for tables, and {model.type} looks at the images themselves."
            remedy = 'Use a model such as "logistic", or give this arm preprocess = { embedding = false }.'
            yield Problem("preprocess.embedding", cause, remedy)
        elif self.columns and not (takes_rows or isinstance(model, ImageNetwork)):
            remedy = "Use a built-in network, or set preprocess.embedding and use a model for tables."
            yield Problem("preprocess.predictors", f"{model.type} cannot be shown columns.", remedy)
        if self.given.get("slices") and not self.embeds:
            yield Problem("preprocess.slices", "Only an embedding cuts scans into slices.", "Remove it.")
        yield from self._copy_problems(model)

    def _copy_problems(self, model: Model) -> Iterator[Problem]:
        key, copies = "preprocess.copies", self.given.get("copies")
        if not copies or "copies" not in self.data.preprocess_keys or self.columns_only:
            return
        if not self.embedding:
            remedy = "Use training.augment, and give this arm preprocess = { copies = false }."
            yield Problem(key, "Copies are made only for an embedding.", remedy)
        elif self.columns or model.takes_bags:
            cause = "Each copy would count a patient's columns once more."
            cause = cause if self.columns else f"{model.type} cannot learn from copies."
            yield Problem(key, cause, "Give this arm preprocess = { copies = false }.")
        for preset in dict.fromkeys(one for one in copies if one not in self.data.augmentations):
            choices = listing([f'"{one}"' for one in self.data.augmentations], last="or")
            yield Problem(key, f'"{preset}" is not for {self.data.title}.', f"Use {choices}.")
