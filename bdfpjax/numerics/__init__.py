"""Numerical building blocks that know nothing of the models."""
