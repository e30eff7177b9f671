"""Exact graph-to-graph transforms. `pipeline` lists them in order."""
