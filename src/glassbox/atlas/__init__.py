"""Runs many investigations at once: the atlas of behaviors, and ladders of models."""
