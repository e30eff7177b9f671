"""Idiomatic PyMC forms of BUGS constructs, one per file. `translation.idiom_printer` lists them."""
