"""Failures as messages and exit statuses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedstudy.problems import RunError, StudyError, counted

WRONG_INPUT, RUN_FAILED = 2, 1


def printable(text: str) -> str:
    """A control character in a study or a file's name could hide part of what is shown."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except StudyError as error:
        entries = (
            f"\n{printable(one.where)}\n  {printable(one.cause)}\n  {printable(one.remedy)}\n" for one in error.problems
        )
        print(f"Found {counted(len(error.problems), 'problem')}:\n", *entries, sep="", end="", file=sys.stderr)
        sys.exit(WRONG_INPUT)
    except RunError as error:
        print(f"{error}\nThe same command resumes the run. A changed study needs a new --out.", file=sys.stderr)
        sys.exit(RUN_FAILED)
    except OSError as error:
        print(f"{error}\nMend that, and repeat the command. A run resumes where it stopped.", file=sys.stderr)
        sys.exit(RUN_FAILED)
