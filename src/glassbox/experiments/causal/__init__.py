"""Tests a causal model against the real one: by interchange, on shifted rows, and by standing in for attention."""
