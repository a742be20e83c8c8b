"""Calls that go on after their caller has stopped waiting. The same call, made again, collects the result."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait

from glassbox.core.progress import Progress
from glassbox.core.schema import Json

Work = Callable[[Progress], Json]
_PULSE = 0.5


class _Job:
    def __init__(self, work: Work) -> None:
        self.result: Future[Json] = Future()
        self.label, self.done, self._since = "starting", 0.0, (time.monotonic(), 0.0)
        self._is_cancelled = False
        self._thread = threading.Thread(target=self._run, args=(work,))
        self._thread.start()

    def _run(self, work: Work) -> None:
        try:
            self.result.set_result(work(self._hear))
        except Exception as error:
            self.result.set_exception(error)

    def _hear(self, label: str, done: float) -> None:
        if self._is_cancelled:
            raise CancelledError
        if done < self.done or not self.done:
            self._since = time.monotonic(), done
        self.label, self.done = label, done

    def state(self) -> Json:
        started, before = self._since
        left = (time.monotonic() - started) * (1 - self.done) / (self.done - before) if self.done > before else None
        return {
            "status": "running",
            "step": self.label,
            "done": round(self.done, 3),
            "seconds_left_in_step": left and round(left),
            "note": "Make the same call again to collect the result. It is charged once.",
        }

    def cancel(self) -> None:
        self._is_cancelled = True
        self._thread.join()


class Jobs:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._jobs: dict[str, _Job] = {}
        self._lock = threading.Lock()

    def run(self, call: object, seconds: float | None, work: Work) -> Json:
        """`call` is all that identifies the work. With `seconds`, the reply may say that it is still running."""
        with self._lock:
            job = self._jobs.get(key := repr(call))
            if job is None and seconds is not None:
                job = self._jobs[key] = _Job(work)
        if job is None:
            return work(self._progress)
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        try:
            while not wait([job.result], max(0, min(_PULSE, deadline - time.monotonic()))).done:
                self._progress(job.label, job.done)
                if time.monotonic() >= deadline:
                    return job.state()
        except BaseException:
            self._jobs.pop(key, job).cancel()
            raise
        return self._jobs.pop(key, job).result.result()

    def close(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].cancel()
