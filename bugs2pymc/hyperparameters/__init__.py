"""Maximum marginal likelihood estimates of hyperparameters."""
