"""Structure in a graph, detected once for transforms, step methods and the translation."""
