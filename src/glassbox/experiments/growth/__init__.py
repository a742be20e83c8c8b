"""Starts from one prompt: finds the words that matter, a counterfactual, and a family of prompts around it."""
