"""Printing that cannot fail, and failures as messages and exit statuses."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedstudy.problems import RunError, StudyError, counted

WRONG_INPUT, RUN_FAILED = 2, 1
_PLAIN = str.maketrans({"’": "'", "“": '"', "”": '"', "–": "-", "−": "-", "×": "x"})


def tolerate_any_encoding() -> None:
    """Keeps printing from failing where a stream lacks a letter, as a redirected one on Windows often does."""

    def spelt_out(error: UnicodeError) -> tuple[bytes, int]:
        assert isinstance(error, UnicodeEncodeError)
        return error.object[error.start : error.end].translate(_PLAIN).encode("ascii", "backslashreplace"), error.end

    codecs.register_error("fedstudy", spelt_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="fedstudy")


def printable(text: str) -> str:
    """Blanks control characters, with which a study or a file's name could hide part of what is shown."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


@contextmanager
def explained() -> Iterator[None]:
    """Turns fedstudy's errors into a message and an exit status."""
    try:
        yield
    except StudyError as error:
        print(f"Found {counted(len(error.problems), 'problem')}:", file=sys.stderr)
        for one in error.problems:
            print(f"\n{printable(one.where)}\n  {printable(one.cause)}\n  {printable(one.remedy)}", file=sys.stderr)
        sys.exit(WRONG_INPUT)
    except RunError as error:
        print(f"{error}\nThe same command resumes the run. A changed study needs a new --out.", file=sys.stderr)
        sys.exit(RUN_FAILED)
    except OSError as error:
        print(f"{error}\nMend that, and repeat the command. A run resumes where it stopped.", file=sys.stderr)
        sys.exit(RUN_FAILED)
