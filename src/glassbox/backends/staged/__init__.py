"""The executor for models whose modules are out of reach: a plan becomes jobs, which run wherever the model is."""
