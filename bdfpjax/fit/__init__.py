"""One-call fits and their results."""
