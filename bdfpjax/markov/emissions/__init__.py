"""What each state emits: priors on the parameters, their likelihoods and their updates."""
