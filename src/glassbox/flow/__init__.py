"""Measures what a model reads and where it sends it, and fits a readable approximation to those measurements.

`cues.py` finds the tokens that decide each row's output, and `stages.py` follows them to the logits. `surrogate.py`
fits one step of attention to the model, on the prompts of `observations.py` and the classes of `answers.py`.
"""
