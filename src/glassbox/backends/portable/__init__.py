"""Runs plans on models whose modules are not in this process. A plan is split into jobs, which run beside the model."""
