"""glassbox is an autonomous interpretability lab. `Lab` and `GlassboxError` are the whole public interface."""

from glassbox.core.errors import GlassboxError
from glassbox.tools.lab import Lab

__all__ = ["GlassboxError", "Lab"]
