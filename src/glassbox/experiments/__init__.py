"""The kinds of experiment (*primitives*), and the code that runs one and records it.

To add a primitive, write one file in `primitives/` and list it in `primitives/__init__.py`.
`docs/architecture.md` has a worked example.
"""
