"""Stores an investigation on disk, and checks a scientist's claims against its records. It runs no model."""
