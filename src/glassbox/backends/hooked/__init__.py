"""Runs plans on models that are torch modules in this process."""
