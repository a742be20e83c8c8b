"""Puts a hypothesis to the test on held-out rows, and writes the verdict."""
