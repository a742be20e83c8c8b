"""Reads the user's trust settings. They come only from the environment, so that no tool call can widen them."""

import os
from pathlib import Path

from glassbox.core.errors import GlassboxError, listed


def trusts_checkpoints() -> bool:
    """Return whether code that a checkpoint ships may run, and any pickle be opened."""
    return os.environ.get("GLASSBOX_TRUST_CODE") == "1"


def user_path(name: str | os.PathLike[str]) -> Path:
    """Expand a leading ~. Unlike pathlib, this leaves a name such as ~$rows.xlsx as it is."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def roots(by_default: bool) -> list[Path] | None:
    """Return the folders that may be read, or None for any.

    `by_default` limits them even if the user has named none.
    """
    named = os.environ.get("GLASSBOX_ROOTS")
    if named:
        folders = named.split(os.pathsep)
    elif by_default:
        from huggingface_hub.constants import HF_HUB_CACHE

        folders = [".", HF_HUB_CACHE, os.environ.get("GLASSBOX_GGUF_DIR", "")]
    else:
        return None
    return [user_path(folder).resolve() for folder in folders if folder]


def require_within(path: Path, allowed: list[Path]) -> None:
    if not any(path.resolve().is_relative_to(root) for root in allowed):
        raise GlassboxError(
            "bad_file",
            f"'{path}' is outside the folders that may be read ({listed(allowed)}). Move it there, or have the user "
            "add its folder to GLASSBOX_ROOTS.",
        )
