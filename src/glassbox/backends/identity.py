"""Identifies a model by everything that determines its function, so that no investigation mixes two models' results."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Identity:
    weights: str
    """The digest of the weights. A GGUF file's covers its configuration and its tokenizer too."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """The digest of each other part, by the name that a message gives it, such as "configuration"."""

    @property
    def parts(self) -> dict[str, str]:
        return {"weights": self.weights, **self.settings}

    @property
    def fingerprint(self) -> str:
        return digest(self.parts) if self.settings else self.weights

    def matches(self, fingerprint: str) -> bool:
        """Return whether a stored fingerprint is this model's. In older investigations it covers the weights alone."""
        return fingerprint in (self.fingerprint, self.weights)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
