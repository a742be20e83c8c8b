"""Holds the behaviors of the blind test, by round."""
