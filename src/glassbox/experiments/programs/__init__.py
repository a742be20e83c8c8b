"""Reads a hypothesis's program, compiles it to a causal model, and runs it in a sandbox."""
