"""Draws plots and writes reports. They are made from records alone, so they need no model."""
