"""Changes of variables that improve the geometry of the posterior."""
