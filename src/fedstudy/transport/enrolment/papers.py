"""The two files that enrol a site: its request, and the certificate that comes back. Neither holds a secret."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field

from fedstudy.files import write_whole
from fedstudy.formats import upgraded
from fedstudy.problems import Problem, StudyError
from fedstudy.transport.certificates import HubName, fingerprint_of, key_fingerprint, parsed, requested_key
from fedstudy.transport.folders import HOST

_LARGEST = 2**16  # bytes


class _Paper(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
    what: ClassVar[str]

    site: str

    @property
    def fingerprint(self) -> str:
        """That of the site's TLS key. Raises ValueError if the paper is not sound."""
        raise NotImplementedError

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                fields = upgraded(json.loads(file.read(_LARGEST)), [], path)
            del fields["format"]
            paper = cls.model_validate(fields)
            _ = paper.fingerprint
            return paper
        except OSError as error:
            raise StudyError(Problem(str(path), f"This cannot be read: {error.strerror}.", "Check the path.")) from None
        except (ValueError, KeyError, TypeError, RecursionError):
            remedy = "Check the file's name, or have it sent again as an attachment."
            raise StudyError(Problem(str(path), f"This is not {cls.what}, or it is damaged.", remedy)) from None

    def write(self, path: Path) -> Path:
        write_whole(path, json.dumps({"format": 1} | self.model_dump(), indent=2) + "\n")
        return path


class SiteRequest(_Paper):
    what: ClassVar[str] = "a request from `fedstudy site request`"

    request: str  # PKCS #10
    key: str = Field(pattern="^[0-9a-f ]{39}$")  # the fingerprint of the site's key for secure sums

    @property
    def fingerprint(self) -> str:
        return key_fingerprint(requested_key(self.request))


class SiteCertificate(_Paper):
    what: ClassVar[str] = "a certificate from `fedstudy hub add`"

    host: str = Field(pattern=HOST)
    port: int = Field(ge=1, le=65535)
    root: str
    certificate: str

    @property
    def fingerprint(self) -> str:
        return key_fingerprint(parsed(self.certificate, issuer=parsed(self.root)).public_key())

    @property
    def hub(self) -> HubName:
        return HubName(f"{self.host}:{self.port}", fingerprint_of(parsed(self.root)))
