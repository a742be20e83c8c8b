"""Tests a hypothesis on held-out rows, and gives the verdict.

`attempt.py` runs the measurements, `checks.py` judges each, `verdict.py` combines them, and `record.py` stores them.
`checks.py` also says how to add a check.
"""
