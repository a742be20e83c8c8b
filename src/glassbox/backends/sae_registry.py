"""Loads a published SAE through sae-lens, which knows each release's format and what its files leave unsaid."""

import importlib.util
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from glassbox.backends.tensors import SaeFormulas
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.sae import Sae
from glassbox.core.sites import ERROR
from glassbox.core.trust import user_path

_PROBES = 8


def is_installed() -> bool:
    return importlib.util.find_spec("sae_lens") is not None


def published_sae(source: str) -> Any:
    """Return sae-lens's SAE for RELEASE/ID, or for a folder on the Hub that its registry lists. Else return None."""
    if user_path(source).exists() or Path(source).is_absolute() or not is_installed():
        return None
    with redirect_stdout(sys.stderr):
        from sae_lens import SAE
        from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

        releases = get_pretrained_saes_directory()
        release, _, id = source.partition("/")
        if release in releases:
            if id in releases[release].saes_map:
                return SAE.from_pretrained(release, id)
            if not releases[release].repo_id.startswith(f"{release}/"):
                raise GlassboxError("bad_file", f"is not in that release. {suggest(id, releases[release].saes_map)}")
        for name, listed in releases.items():
            for id, folder in listed.saes_map.items():
                if source.strip("/") == f"{listed.repo_id}/{folder}":
                    return SAE.from_pretrained(name, id)
    return None


@torch.no_grad()
def require_same_function(ours: Sae, theirs: Any) -> None:
    """Raise unless our SAE formulas reproduce sae-lens's output, on centred inputs of widely different norms."""
    probes = torch.randn(_PROBES, len(ours.offset), generator=torch.Generator().manual_seed(0))
    probes = (probes - probes.mean(1, keepdim=True)) * torch.logspace(-1, 2, _PROBES)[:, None]
    error = SaeFormulas(ours.select([ERROR]).data(), "cpu").written(probes)
    expected = theirs(probes)
    if ((probes - error - expected).norm(dim=1) > 0.01 * (expected.norm(dim=1) + probes.norm(dim=1))).any():
        raise GlassboxError(
            "unsupported", "computes something else in sae-lens than here. Use a ReLU, JumpReLU, gated or top-k one."
        )
