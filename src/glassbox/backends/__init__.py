"""Everything that runs a model. The only layer that imports a model runtime, and only once one is opened."""
