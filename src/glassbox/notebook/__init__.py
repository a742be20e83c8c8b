"""Keeps an investigation on the disk, and checks the claims that enter it. It knows nothing of models."""
