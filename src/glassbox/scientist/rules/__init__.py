"""Bottom-up program synthesis with observational equivalence, scored by description length.

A *term* is an expression in a small language over tokens, and a *rule* is a term that gives the model's output.
"""
