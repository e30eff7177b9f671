from pathlib import Path

import pytest

from bugs2pymc.library.reference import PAGE_RENDERERS


@pytest.mark.parametrize("file", PAGE_RENDERERS)
def test_reference_page_is_up_to_date(file):
    page = Path(__file__).parents[2] / "docs" / file
    assert page.read_text("utf-8") == PAGE_RENDERERS[file](), "run: python -m bugs2pymc.library.reference docs"
