"""The base of every table in a study file."""

import hashlib
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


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
        optional = {field.alias or name for name, field in cls.model_fields.items() if field.default is None}
        return {key: None if value is False and key in optional else value for key, value in given.items()}

    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()
