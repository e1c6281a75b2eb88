"""The messages that go by post. None of them rests on a patient."""

from datetime import date
from typing import Annotated, Literal

from pydantic import Field

from fedstudy.federation.secure_sum import Hex
from fedstudy.federation.wire import Message

MOST_OPEN = 100  # proposals to one site at a time
LONGEST_REMARK = 2_000  # letters of a note or a reason
LARGEST_LETTER = 20_000_000  # bytes

Remark = Annotated[str, Field(max_length=LONGEST_REMARK)]
State = Literal["unseen", "waiting", "approved", "declined", "withdrawn", "expired", "lapsed"]


class Poll(Message):
    """Asks how a site stands on some studies."""

    studies: Annotated[list[Hex], Field(max_length=MOST_OPEN)]
    all_open: bool = False  # these are all the open proposals, so any other in its inbox is closed


class Standing(Message):
    state: State
    reason: Remark = ""  # why it declined
    until: date | None = None  # an approval's last day
    note: Hex | None = None  # the digest of the coordinator's note that it has

    def __str__(self) -> str:
        words = {
            "unseen": "has not received it",
            "waiting": "has not decided",
            "approved": "approved" + (f" until {self.until}" if self.until else ""),
            "declined": f"declined: {self.reason}",
            "withdrawn": "withdrew its approval",
            "expired": "has let its approval expire",
            "lapsed": "must approve it again, after an upgrade or a change of hub",
        }
        return words[self.state]


class Standings(Message):
    studies: dict[Hex, Standing]
    key: Annotated[str, Field(pattern="^[0-9a-f ]{39}$")]  # the fingerprint of its key for secure sums


class GivenCard(Message):
    """The model.json of a saved model that a study tests."""

    arm: str
    folder: str  # its name only
    text: str


class Proposed(Message):
    """A study for the site's staff to read. It is only stored, until they open it."""

    study: Hex  # its hash, which the site checks when it opens it
    title: Annotated[str, Field(min_length=1, max_length=LONGEST_REMARK)]
    note: Remark
    text: str  # the study file
    cards: Annotated[list[GivenCard], Field(max_length=1_000)] = []
