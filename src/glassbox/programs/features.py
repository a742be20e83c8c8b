"""Implements `feature("NAME", position)`, with which a program reads a number from the model, in context.

The number is the activation at that position, projected on a saved direction of unit length or read by a readout of
`cue_features`. Since an activation can hold all that the model has computed so far, verification checks that features
do not supply the answer (`cues.py`).
"""

from collections.abc import Callable, Iterable

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array
from glassbox.core.site_names import parse_sites
from glassbox.core.sites import Site, Subspace
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.methods.activations import normalized


def direction_named(context: ExperimentContext, name: str) -> tuple[Site, Array]:
    """Return the site and the unit vector of NAME, or of a site such as resid4:NAME."""
    (site, *others) = parse_sites(
        name if ":" in name else f"{context.artifacts.main_site(name)}:{name}", context.architecture
    )
    if others or not isinstance(site, Subspace) or site.position is not None:
        raise GlassboxError(
            "bad_program", f"'{name}' is not a direction. Write NAME, or resid4:NAME without a position."
        )
    axes = context.artifacts.axes(site)
    if len(axes) > 1:
        raise GlassboxError(
            "bad_program",
            f"'{name}' spans {len(axes)} dimensions, so it gives no single number. Save a direction with positive set.",
        )
    return site, axes[0]


class Feature:
    def __init__(self, context: ExperimentContext, name: str) -> None:
        self._context = context
        self._values_of: Callable[[Array], Array]
        if readout := context.artifacts.readout(name, in_context=True):
            self.point, self._values_of = readout.point, lambda values: readout.of(normalized(values))
        else:
            site, vector = direction_named(context, name)
            self.point, self._values_of = site.point, lambda values: values @ vector
        self._values: dict[Tokens, list[float]] = {}

    def prepare(self, prompts: Iterable[Tokens]) -> None:
        """Read the feature on those of the prompts that are new, in one batch."""
        new = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._values]
        for chunk, activations in self._context.activations(new, [self.point]) if new else ():
            for prompt, values in zip(new[chunk], self._values_of(activations[self.point][:, :, 0]), strict=True):
                self._values[prompt] = values[: len(prompt)].tolist()

    def values(self, prompt: Tokens) -> list[float]:
        return self._values[prompt]
