"""Rows: read from files or drawn from templates, tokenized, and split. Knows no model but its tokenizer."""
