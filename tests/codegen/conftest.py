import pytensor
import pytest


@pytest.fixture(autouse=True)
def python_linker():
    """Use the Python linker by default: a scan's inner graph uses the default mode, not its caller's."""
    with pytensor.config.change_flags(mode="FAST_COMPILE", linker="py", cxx=""):
        yield
