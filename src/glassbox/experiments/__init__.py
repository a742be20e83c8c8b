"""Runs experiments. A primitive writes plans and reads their results; it never touches a model or names a backend."""
