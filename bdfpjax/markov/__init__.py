"""Reversible Markov chains and hidden Markov models: priors, likelihoods, moves and kinetics."""
