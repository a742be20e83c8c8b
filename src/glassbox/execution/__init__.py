"""Runs plans on a model for an experiment: its rows and metrics, the kinds of site, and saved directions and SAEs."""
