"""True hypotheses of models whose circuits are known, and wrong ones that differ from them by a single fault."""
