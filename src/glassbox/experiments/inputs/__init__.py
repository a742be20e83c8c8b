"""Chooses what an experiment runs on: the dataset, its rows, and their prompts as token sequences."""
