"""A small language of programs over tokens, and the search for the shortest that matches a model."""
