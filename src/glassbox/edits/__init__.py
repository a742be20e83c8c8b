"""Edits prompts: proposes other tokens and words, applies them, and keeps the results that are natural.

Token-level edits (`token_edits.py`, `rewording.py`) give the counterfactuals and the shifted prompts (`shifts.py`) that
test a program. Word-level edits (`word_edits.py`, `family.py`) build a dataset around a single prompt.
"""
