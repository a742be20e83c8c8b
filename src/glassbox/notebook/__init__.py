"""What an investigation keeps on disk. Knows nothing of models, or of what a record means."""
