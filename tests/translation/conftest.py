from tests.codegen.conftest import python_linker

__all__ = ["python_linker"]
