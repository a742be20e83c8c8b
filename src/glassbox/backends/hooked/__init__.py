"""Runs plans on a torch model in this process, with hooks on its own modules.

`executor.py` is the entry point. It runs each batch by the *fast pass* (`fast.py`), which computes only what an
intervention can change, or by the *plain pass* (`plain.py`), which is the model's own forward. A batch is laid out as
`[line, cell]`: see `schedule.py`.
"""
