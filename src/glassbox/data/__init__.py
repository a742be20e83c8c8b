"""Builds datasets: reads rows from files or samples them from templates, tokenizes them, and splits
off held-out rows.
"""
