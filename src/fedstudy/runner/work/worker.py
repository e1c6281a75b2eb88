"""The run's handle on one worker process."""

import subprocess
from collections.abc import Callable
from contextlib import suppress

from fedstudy import helper_process
from fedstudy.federation.wire import Message
from fedstudy.runner.work.worker_messages import Advanced, LeaveCores, Ready, received, send


class Worker:
    def __init__(self) -> None:
        process = helper_process.start(f"{__package__}.worker_process", replies=subprocess.PIPE)
        assert process.stdin and process.stdout
        self._process, self._requests, self._replies = process, process.stdin, process.stdout
        self._left = 0

    def ask(self, request: Message, advanced: Callable[[Advanced], None] = lambda news: None) -> bool:
        """Waits until the worker has done as asked, and returns False if it has died instead."""
        self._send(request)
        accepted: list[type[Message]] = [Advanced, Ready]
        for reply in received(self._replies, *accepted):
            if not isinstance(reply, Advanced):
                return True
            advanced(reply)
        # Its files are the run's again only once it is gone.
        self.kill()
        return False

    def leave_cores(self, cores: int) -> None:
        if cores != self._left:
            self._left = cores
            self._send(LeaveCores(cores=cores))

    def _send(self, message: Message) -> None:
        with suppress(OSError):  # `ask` finds that it has died
            send(self._requests, message)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self._replies.close()
        with suppress(OSError):
            self._requests.close()
