import pytest

from ..test_docs import NEEDS_PEERS, assert_runs


@pytest.mark.parametrize("page", NEEDS_PEERS, ids=lambda page: page.name)
def test_a_page_that_needs_other_libraries_runs_from_top_to_bottom(page, tmp_path):
    assert_runs(page, tmp_path)
