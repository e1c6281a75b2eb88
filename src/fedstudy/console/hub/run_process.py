"""One run in a process of its own, since the device, the jobs and the figures' settings hold for a whole process."""

import sys
import traceback
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from fedstudy.hospital.kit_files import KitFile
from fedstudy.problems import Problem, RunError, StudyError

LAUNCH, ALIVE, ERRORS = "launch.json", "alive.lock", "errors.log"


class Launch(KitFile):
    """What the console asked for, and what the run said beyond its job's record, which may never have been made."""

    title: str
    study: str  # its hash
    file: Path
    out: Path
    home: Path  # the hub's folder, or where a simulation keeps its record
    real: bool
    await_approvals: bool = False
    started: datetime
    ended: datetime | None = None
    remarks: list[str] = []
    problems: list[Problem] = []


def main(folder: Path) -> None:
    with FileLock(folder / ALIVE):
        from fedstudy import api

        launch, problems = Launch.read(folder / LAUNCH), list[Problem]()

        def note(event: api.Event) -> None:
            if isinstance(event, api.Remark):
                launch.remarks.append(event.text)
                launch.write(folder / LAUNCH)

        hub, record_in = (launch.home, None) if launch.real else (None, launch.home)
        try:
            api.run(
                launch.file,
                launch.out,
                hub=hub,
                record_in=record_in,
                await_approvals=launch.await_approvals,
                on_event=note,
            )
        except api.CancelledError:
            pass
        except StudyError as error:
            problems += error.problems
        except (RunError, OSError) as error:
            problems.append(Problem(launch.title, str(error), "Once that is mended, the run can be resumed."))
        except Exception:
            traceback.print_exc()
            problems.append(unexplained(launch, folder))
        launch.model_copy(update={"ended": datetime.now(UTC), "problems": problems}).write(folder / LAUNCH)


def unexplained(launch: Launch, folder: Path) -> Problem:
    remedy = f"Any details may quote patients’ values, so they are only in {folder / ERRORS}."
    return Problem(launch.title, "The run ended unexpectedly.", remedy)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
