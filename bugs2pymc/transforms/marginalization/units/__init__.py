"""Integration over the few latent nodes of each unit, such as an individual's activity centre."""
