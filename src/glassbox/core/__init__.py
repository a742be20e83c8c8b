"""Holds the vocabulary that every other layer shares. Nothing here imports a model runtime."""
