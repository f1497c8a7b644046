"""The `GibbsNUTS` kernel and the runner that the fits use."""
