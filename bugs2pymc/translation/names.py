"""Map BUGS names to Python identifiers and PyMC names."""

from collections.abc import Iterable

from bugs2pymc.codegen.function_body import NameAllocator, to_identifier

# ArviZ reserves these dimension names.
SAMPLE_DIMS = ("chain", "draw")


class NameMap:
    """PyMC has one namespace for variables and dimensions. BUGS names that are valid in it are unchanged."""

    def __init__(self, arrays: Iterable[str], name_allocator: NameAllocator) -> None:
        # Valid identifiers are allocated first: `a_b` keeps its name, and `a.b` gets a suffix.
        arrays = sorted(arrays, key=lambda array: to_identifier(array) != array)
        self.python_names = {array: name_allocator.allocate_name(to_identifier(array)) for array in arrays}
        self.label_allocator = NameAllocator(SAMPLE_DIMS)
        # PyMC treats a name that ends in two underscores as a transformed variable.
        conflicting_names = [array for array in arrays if array in SAMPLE_DIMS or array.endswith("__")]
        self.pymc_names = {
            array: self.label_allocator.allocate_name(array) for array in arrays if array not in conflicting_names
        }
        self.pymc_names |= {
            array: self.label_allocator.allocate_name(array.rstrip("_") + "_") for array in conflicting_names
        }
