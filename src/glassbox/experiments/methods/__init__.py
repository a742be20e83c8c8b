"""Holds the methods that several primitives and verification share, such as patching, ablation and controls."""
