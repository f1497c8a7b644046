"""Dynamic networks: the sigmoid likelihood and its scores for the feature moves."""
