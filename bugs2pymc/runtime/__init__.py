"""The runtime library: definitions that are copied into generated files where PyMC has no exact equivalent.

`library.formulas` reads these files as text. It copies the definitions that a model needs into its source, and executes
the same formulas on NumPy arrays, with `pt` bound to `library.numpy_tensor`. A definition may therefore use only `np`,
`pt`, `pm`, `pytensor` and other definitions (so thresholds are locals), and no local may have a definition's name.

Densities use only basic tensor operations, with no loop whose length depends on a value.
"""
