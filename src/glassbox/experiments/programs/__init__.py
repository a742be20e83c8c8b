"""Reads a hypothesis's program, runs it in a sandbox, and tests its steps against the model."""
