"""Runs investigations one after another, or spreads them over a Ray cluster whose nodes share a folder."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from glassbox.backends.registry import require_extra
from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress, Say, silent
from glassbox.core.schema import Json
from glassbox.tools.lab import Lab

Item = TypeVar("Item")
Result = TypeVar("Result")
Work = Callable[[Lab, Item, Say], Result]
_RETRIES = 3


@dataclass(frozen=True)
class Failure:
    message: str


def spread(
    work: Work[Item, Result], items: Sequence[Item], home: Path, ray: str | None, progress: Progress, say: Say
) -> Iterator[tuple[Item, Result | Failure]]:
    """Do the work on each item, and yield the item with its result as it ends. `ray` is the cluster's address."""
    if ray and items:
        with redirect_stdout(sys.stderr):  # Ray prints there when a node dies.
            yield from _on_cluster(work, items, home.resolve(), ray, progress)
        return
    with Lab(home, progress=progress) as lab:
        for item in items:
            yield item, _result(work, lab, item, say)


def _result(work: Work[Item, Result], lab: Lab, item: Item, say: Say) -> Result | Failure:
    try:
        return work(lab, item, say)
    except GlassboxError as error:
        return Failure(error.message)


def _on_cluster(
    work: Work[Item, Result], items: Sequence[Item], home: Path, address: str, progress: Progress
) -> Iterator[tuple[Item, Result | Failure]]:
    """Give each node one item at a time. If a node dies, another goes on from the investigation's notebook."""
    require_extra("ray", "ray", "A cluster")
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise GlassboxError("unreachable", f"No Ray cluster answers at {address} ({error}). Run ray start.") from None
    home.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".cluster", dir=home) as marker:
            # An item asks for all that the smallest node has, so that no node takes two.
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
            needs: Json = {
                "num_cpus": min((node["CPU"] for node in nodes), default=1),
                "num_gpus": min((node.get("GPU", 0) for node in nodes), default=1),
            }
            remote: Any = ray.remote(max_retries=_RETRIES, **needs)(_on_node)
            waiting = {remote.remote(work, item, Path(marker), Path.cwd()): item for item in items}
            while waiting:
                progress(f"{len(waiting)} of {len(items)} left", 1 - len(waiting) / len(items))
                for ended in ray.wait(list(waiting), timeout=1)[0]:
                    try:
                        result = ray.get(ended)
                    except ray.exceptions.RayError as error:
                        result = Failure(f"The node failed: {str(error).strip().splitlines()[-1][:300]}")
                    yield waiting.pop(ended), result
    finally:
        ray.shutdown()


def _on_node(work: Work[Item, Result], item: Item, marker: Path, working_folder: Path) -> Result | Failure:
    if not marker.exists():
        return Failure("A node does not see the investigations' folder. Mount it at the same path on all of them.")
    if working_folder.is_dir():
        os.chdir(working_folder)  # A model's path starts from there.
    with Lab(marker.parent, progress=silent) as lab:
        return _result(work, lab, item, lambda line: None)
