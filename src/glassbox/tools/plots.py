"""Keeps track of the plots that nobody has asked for yet, and draws them on the side during a long investigation.

A report needs every plot. A helper process of the lowest priority draws them while the model's work leaves a core idle.
Nothing depends on it: whoever wants a plot that is missing draws it.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from glassbox.core.errors import GlassboxError
from glassbox.notebook.investigation import Investigation
from glassbox.records.entries import ResultEntry
from glassbox.report.exports import exported

_MANY_PLOTS = 4
_LONG_SECONDS = 15
"""The helper starts once that many plots are waiting, and the first has waited for this long."""
_LOWEST_PRIORITY = 19
_SECONDS_TO_END = 2


class _Plot(NamedTuple):
    home: str
    investigation: str
    id: str

    def draw(self) -> None:
        investigation = Investigation(Path(self.home), self.investigation)
        for entry in investigation.results():  # A reply may outlive its investigation, which then has none.
            if entry.id == self.id:
                exported(investigation, entry, "png")


class PendingPlots:
    def __init__(self) -> None:
        self._waiting_since: dict[_Plot, float] = {}
        self._helper: subprocess.Popen[bytes] | None = None

    def add(self, investigation: Investigation, entry: ResultEntry) -> Callable[[], None]:
        """Return the function that draws an entry's plot now."""
        plot = _Plot(str(investigation.folder.parent.absolute()), investigation.name, entry.id)
        self._waiting_since[plot] = time.monotonic()
        waiting = self._waiting_since.copy()
        waited = time.monotonic() - min(waiting.values())
        with suppress(OSError):
            if self._helper:
                self._hand_over(plot)
            elif os.name == "posix" and len(waiting) >= _MANY_PLOTS and waited >= _LONG_SECONDS:
                self._helper = _started_helper()
                self._hand_over(*waiting)
        return partial(self._draw, plot)

    def close(self) -> None:
        """Draw all that are left, from the last, since the helper works from the first."""
        for plot in reversed(list(self._waiting_since)):
            with suppress(GlassboxError):  # get_plot can draw it later, and says what is wrong.
                self._draw(plot)
        helper, self._helper = self._helper, None
        if helper and helper.poll() is None:
            try:
                helper.communicate(timeout=_SECONDS_TO_END)
            except subprocess.TimeoutExpired:
                helper.kill()
                helper.wait()

    def _draw(self, plot: _Plot) -> None:
        self._waiting_since.pop(plot, None)
        plot.draw()

    def _hand_over(self, *plots: _Plot) -> None:
        assert self._helper and self._helper.stdin
        for plot in plots:
            self._helper.stdin.write(f"{json.dumps(plot)}\n".encode())


def _started_helper() -> subprocess.Popen[bytes]:
    command, nothing = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
    helper = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, stdout=nothing, stderr=nothing)
    assert helper.stdin
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, helper.pid, _LOWEST_PRIORITY)
    os.set_blocking(helper.stdin.fileno(), False)  # If it has fallen far behind, it misses a plot, and nobody waits.
    return helper


if __name__ == "__main__":
    for line in sys.stdin:
        with suppress(GlassboxError):
            _Plot(*json.loads(line)).draw()
