"""Tests a hypothesis on held-out rows, and gives the verdict.

`attempt.py` runs the measurements, `verdict.py` turns them into checks and a verdict, and `record.py` stores them.
"""
