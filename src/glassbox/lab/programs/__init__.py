"""A hypothesis's program: reading it, running it in a sandbox, and testing its steps against the model."""
