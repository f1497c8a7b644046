"""Feature allocations over time: priors, likelihoods, moves and summaries."""
