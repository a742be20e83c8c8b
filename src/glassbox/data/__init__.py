"""Reads rows from files or draws them from templates, tokenizes them, and holds some out. It runs no model."""
