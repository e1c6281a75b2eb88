"""The words with which a model or a method describes itself in the report and in a site's approval."""

import json
from typing import Any

from fedstudy.settings import Settings

_CLAIMS = "describe", "describe_visiting", "summary", "discloses", "keeps_dp"


class Described(Settings):
    """A model or method that gives its own words. Each default is vague, but true of any subclass.

    Claims are inherited only within one package. A plug-in that subclasses `FedAvg` and says nothing of itself gets
    the defaults: it is never reported as federated averaging, nor taken to keep differential privacy.
    """

    type: str

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in _CLAIMS:
            authors = [base for base in cls.__mro__ if name in vars(base)]
            if authors and _package(authors[0]) != _package(cls):
                setattr(cls, name, vars(authors[-1])[name])

    def describe(self) -> str:
        """Returns a noun phrase for a paper's methods, such as "a linear support vector machine"."""
        settings = self.model_dump(mode="json", exclude={"type"}, exclude_none=True)
        spelt = ", ".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())
        return f"“{self.type}” ({spelt})" if spelt else f"“{self.type}”"

    def discloses(self) -> str:
        """Returns whole sentences for a site's approval on what leaves the site, beyond what its tasks say."""
        return ""


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
