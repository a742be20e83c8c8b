"""Runs plans and scores their results. The context here is a primitive's only way to the model."""
