"""Everything that runs a model. No other package imports torch, and this one does only when a model is opened."""
