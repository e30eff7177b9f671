"""The step method for a Gaussian block and its hyperparameters: see docs/gaussian-blocks.md."""
