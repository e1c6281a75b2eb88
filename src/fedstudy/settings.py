"""The base of every table in a study file."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ConfigDict, model_validator

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class _Derived:
    owner: "Settings"
    found: dict[str, object] = field(default_factory=dict)


class Settings(BaseModel):
    """Immutable, with no unknown keys and no silent conversions.

    A validator's ValueError is shown to the user: its last sentence is the remedy, the rest the cause.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _false_switches_off(cls, given: Any) -> Any:
        # TOML has no null.
        if not isinstance(given, dict):
            return given
        optional = {own.alias or name for name, own in cls.model_fields.items() if own.default is None}
        return {key: None if value is False and key in optional else value for key, value in given.items()}

    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    def _derived(self, name: str, find: Callable[[], T]) -> T:
        """Works something out once. Unlike a cached property, it does not pass to a copy, which may differ."""
        kept: _Derived | None = vars(self).get("_kept")
        if kept is None or kept.owner is not self:
            kept = vars(self)["_kept"] = _Derived(self)
        if name not in kept.found:
            kept.found[name] = find()
        return cast(T, kept.found[name])
