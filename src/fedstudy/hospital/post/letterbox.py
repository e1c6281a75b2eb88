"""Answers what reaches a site by post. It opens no data, and loads no study that the site has not approved."""

from collections.abc import Callable
from pathlib import Path

from fedstudy.federation.failure import Failure
from fedstudy.federation.wire import Message, WireError, decode, encode, other_version
from fedstudy.hospital.peers import own_fingerprint
from fedstudy.hospital.post import inbox
from fedstudy.hospital.post.letters import LARGEST_LETTER, Poll, Proposed, Standings
from fedstudy.problems import StudyError


class Letterbox:
    def __init__(self, kit: Path, tell: Callable[[str], None] = lambda text: None) -> None:
        self._kit, self._tell = kit, tell

    def handle(self, content: bytes) -> bytes:
        # A reply's header tells a hub of another version which one this is.
        if len(content) > LARGEST_LETTER or other_version(content):
            return encode(Failure(code="unknown-task"))
        kinds: list[type[Message]] = [Poll, Proposed]
        try:
            return encode(self._answer(decode(content, kinds)))
        except WireError:
            return encode(Failure(code="unknown-task"))
        except StudyError:
            return encode(Failure(code="unreadable"))

    def _answer(self, letter: Message) -> Message:
        match letter:
            case Proposed():
                if inbox.receive(self._kit, letter):
                    self._tell(f'The hub proposes "{letter.title}". Read it with `fedstudy site inbox`.')
                return self._standings([letter.study])
            case Poll():
                if letter.all_open:
                    inbox.keep_open(self._kit, letter.studies)
                return self._standings(letter.studies)
        raise WireError("it is not of an accepted kind")

    def _standings(self, studies: list[str]) -> Standings:
        each = {study: inbox.standing(self._kit, study) for study in studies}
        return Standings(studies=each, key=own_fingerprint(self._kit))
