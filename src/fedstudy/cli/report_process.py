"""A second process that writes a run's report. It loads matplotlib and the templates while the run is still training.

If the process fails, the run writes the report itself and meets the error.
"""

import gc
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue


@contextmanager
def report_process(jobs: int) -> Iterator[Callable[[Path], bool]]:
    """Starts it, and gives a function that has it write one results folder's report and says whether it did."""

    def write(folder: Path) -> bool:
        assert process.stdin
        with suppress(OSError):  # it has died, as its status will say
            process.stdin.write(f"{json.dumps(str(folder))}\n".encode())
        return process.wait() == 0

    # It finds the modules that this process does, and none in the working folder.
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
    command, unseen = [sys.executable, "-P", "-m", __name__, str(jobs)], subprocess.DEVNULL
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=unseen, stderr=unseen, env=variables) as process:
        try:
            yield write
        finally:
            process.kill()


def _listen(folders: SimpleQueue[Path]) -> None:
    try:
        for line in sys.stdin:
            folders.put(Path(json.loads(line)))
    finally:
        # The run has ended, however it did, and another may take its folder. Files are only ever written whole.
        os._exit(1)


def _serve(jobs: int) -> None:
    folders = SimpleQueue[Path]()
    threading.Thread(target=_listen, args=[folders], daemon=True).start()
    gc.disable()
    from fedstudy.cli.shared_drawing import draw_ahead
    from fedstudy.report.page import warming_up, write_report
    from fedstudy.results.results_folder import load_results

    for _ in warming_up():
        if not folders.empty():
            break
    gc.freeze()
    gc.enable()
    write_report(load_results(folders.get()), lambda sections: draw_ahead(sections, jobs))


if __name__ == "__main__":
    # An orderly exit would abort, since the listener holds the pipe.
    try:
        _serve(int(sys.argv[1]))
        os._exit(0)
    finally:
        os._exit(1)
