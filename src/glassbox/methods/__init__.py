"""Interpretability methods that primitives, programs and verification share: ablation, pruning, controls and others."""
