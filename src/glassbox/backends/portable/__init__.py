"""Runs plans on models whose modules are out of reach. A plan becomes jobs, which run wherever the model is."""
