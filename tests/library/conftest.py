import pytensor
import pytest


@pytest.fixture(autouse=True)
def python_mode():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx="", traceback__limit=0):
        yield
