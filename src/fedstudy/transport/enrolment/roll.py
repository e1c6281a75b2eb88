"""Tells the hub's FLARE process which certificates are shut out.

A certificate says how often its site's name had been removed when it was signed, and the hub counts the removals.
So one removal shuts out every certificate that a name has had, also those of which the hub keeps no record.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fedstudy.problems import StudyError
from fedstudy.transport.certificates import removals_in
from fedstudy.transport.folders import Hub, read_hub


class Roll:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: tuple[object, dict[str, int]] = None, read_hub(folder).removals

    def shuts_out(self, peer: dict[str, Any] | None) -> bool:
        """`peer` is a certificate as `ssl` gives it. The answer is that of the hub's folder at this moment."""
        subject = dict(pair for part in (peer or {}).get("subject", ()) for pair in part)
        # While someone edits the file, the last that was read holds.
        with suppress(OSError, StudyError):
            found = (self._folder / Hub.file).stat()
            if (stamp := (found.st_ino, found.st_ctime_ns, found.st_size)) != self._known[0]:
                self._known = stamp, read_hub(self._folder).removals
        removals = self._known[1].get(subject.get("commonName", ""), 0)
        return not subject or removals_in(subject.get("organizationName", "")) < removals
