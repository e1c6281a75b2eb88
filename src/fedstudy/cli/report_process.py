"""A second process that writes a run's report. It loads matplotlib and the templates while the run is still training.

If the process fails, the run writes the report itself and meets the error.
"""

import gc
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue

from fedstudy import helper_process


@contextmanager
def report_process(jobs: int) -> Iterator[Callable[[Path], bool]]:
    """Starts it, and gives a function that has it write one results folder's report and says whether it did."""

    def write(folder: Path) -> bool:
        assert process.stdin
        with suppress(OSError):  # it has died, as its status will say
            os.write(process.stdin.fileno(), f"{json.dumps(str(folder))}\n".encode())
        return process.wait() == 0

    with helper_process.start(__name__, str(jobs)) as process:
        try:
            yield write
        finally:
            process.kill()


def _write_report(folders: SimpleQueue[Path]) -> None:
    gc.disable()
    from fedstudy.cli.shared_drawing import draw_ahead
    from fedstudy.report.page import warming_up, write_report
    from fedstudy.results.results_folder import load_results

    for _ in warming_up():
        if not folders.empty():
            break
    gc.freeze()
    gc.enable()
    write_report(load_results(folders.get()), lambda sections: draw_ahead(sections, int(sys.argv[1])))


if __name__ == "__main__":
    helper_process.serve((Path(json.loads(line)) for line in sys.stdin), _write_report)
