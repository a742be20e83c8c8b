"""Defines a small language of programs over tokens, and searches for the shortest that matches a model."""
