"""Programs and their causal tests.

A *program* is a scientist's hypothesis, written as Python: `predict` and the *steps* that it calls. This package parses
it (`source.py`), compiles it to a causal model (`causal_model.py`) and runs it (`sandbox.py`, `runner.py`). It then
tests the program against the real model by interchange interventions (`interchange.py`), on shifted prompts
(`shifted.py`) and in place of attention (`replacement.py`). `outputs.py` and `values.py` have the types of what a
program computes.

A new kind of step belongs here: its value in `values.py`, its syntax in `source.py`, and its role in `causal_model.py`.
"""
