"""Holds the scientists. They have the nine tools and nothing beneath them."""
