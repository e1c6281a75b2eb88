"""Failures as messages and exit statuses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedstudy.problems import RunError, StudyError, counted

WRONG_INPUT, RUN_FAILED = 2, 1


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except StudyError as error:
        entries = (f"\n{problem.where}\n  {problem.cause}\n  {problem.remedy}\n" for problem in error.problems)
        print(f"Found {counted(len(error.problems), 'problem')}:\n", *entries, sep="", end="", file=sys.stderr)
        sys.exit(WRONG_INPUT)
    except RunError as error:
        print(f"{error}\nThe same command resumes the run. A changed study needs a new --out.", file=sys.stderr)
        sys.exit(RUN_FAILED)
    except OSError as error:
        print(f"{error}\nMend that, and repeat the command. A run resumes where it stopped.", file=sys.stderr)
        sys.exit(RUN_FAILED)
