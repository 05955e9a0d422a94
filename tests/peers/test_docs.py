from ..test_docs import NEEDS_PEERS, assert_runs


def test_the_page_on_other_libraries_runs_from_top_to_bottom(tmp_path):
    assert_runs(NEEDS_PEERS, tmp_path)
