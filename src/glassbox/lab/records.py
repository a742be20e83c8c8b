"""Results as the plain JSON that is stored."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from glassbox.core.errors import GlassboxError
from glassbox.core.stats import Estimate


def plain(value: Any) -> Any:
    """Lists, dicts and finite numbers. A result that holds NaN is refused, never stored."""
    if isinstance(value, Estimate):
        return plain(value.json())
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [plain(child) for child in value]
    if isinstance(value, float) and not math.isfinite(value):
        raise GlassboxError("not_finite", "The result holds NaN or infinity. Load the model in float32, and try again.")
    return value
