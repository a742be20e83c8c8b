"""Runs tool calls in the background, so that a caller can stop waiting and collect the result by repeating the call."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from typing import Any, TypeVar

from glassbox.core.progress import Progress
from glassbox.tools.replies import RunningReply

R = TypeVar("R")
_POLL_SECONDS = 0.5


class _RunningCall:
    def __init__(self, work: Callable[[Progress], Any]) -> None:
        self.result: Future[Any] = Future()
        self.label = "starting"
        self.done = 0.0
        self._step_started = time.monotonic()
        self._done_at_step_start = 0.0
        self._is_cancelled = False
        self._thread = threading.Thread(target=self._run, args=(work,))
        self._thread.start()

    def state(self) -> RunningReply:
        seconds_left = None
        if self.done > self._done_at_step_start:
            elapsed = time.monotonic() - self._step_started
            seconds_left = round(elapsed * (1 - self.done) / (self.done - self._done_at_step_start))
        return RunningReply(step=self.label, done=round(self.done, 3), seconds_left_in_step=seconds_left)

    def cancel(self) -> None:
        self._is_cancelled = True
        self._thread.join()

    def _run(self, work: Callable[[Progress], Any]) -> None:
        try:
            self.result.set_result(work(self._on_progress))
        except Exception as error:
            self.result.set_exception(error)

    def _on_progress(self, label: str, done: float) -> None:
        if self._is_cancelled:
            raise CancelledError
        if done < self.done or not self.done:
            self._step_started = time.monotonic()
            self._done_at_step_start = done
        self.label, self.done = label, done


class BackgroundCalls:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._running: dict[str, _RunningCall] = {}
        self._lock = threading.Lock()

    def run(self, call: object, seconds: float | None, work: Callable[[Progress], R]) -> R | RunningReply:
        """Do the work that `call` identifies. With `seconds`, stop waiting then, and say that it is still running."""
        key = repr(call)
        with self._lock:
            if key not in self._running and seconds is not None:
                self._running[key] = _RunningCall(work)
            running = self._running.get(key)
        if running is None:
            return work(self._progress)

        deadline = math.inf if seconds is None else time.monotonic() + seconds
        try:
            while not wait([running.result], max(0, min(_POLL_SECONDS, deadline - time.monotonic()))).done:
                self._progress(running.label, running.done)
                if time.monotonic() >= deadline:
                    return running.state()
        except BaseException:
            self._running.pop(key, running).cancel()
            raise
        return self._running.pop(key, running).result.result()

    def close(self) -> None:
        while self._running:
            _, running = self._running.popitem()
            running.cancel()
