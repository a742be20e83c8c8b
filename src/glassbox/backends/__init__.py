"""Holds everything that runs a model.

No other layer imports a model runtime, and this one does only once one is opened.
"""
