"""The executor for models that are torch modules in this process."""
