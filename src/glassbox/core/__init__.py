"""The types that every other package shares: sites, plans, statistics and errors. Nothing here imports torch."""
