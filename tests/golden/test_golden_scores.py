"""Per-row scores and the JSON of `oracle score` match the recorded outputs."""

import pytest
from golden_cases import (
    METRIC_TOLERANCE,
    SCORE_CASES,
    SCORE_COMMANDS,
    compute_row_scores,
    compute_score_json,
    get_max_mismatch_count,
    get_score_tolerance,
)
from golden_support import (
    assert_arrays_close,
    assert_json_close,
    create_workspace,
    load_expected_arrays,
    load_expected_json,
)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return create_workspace(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("case_name", SCORE_CASES)
def test_row_scores_match(workspace, case_name, subtests):
    actual, expected = compute_row_scores(workspace, case_name), load_expected_arrays("scores", case_name)
    assert list(actual) == list(expected)
    for detector, scores in actual.items():
        with subtests.test(detector):
            tolerance, max_mismatch_count = get_score_tolerance(detector), get_max_mismatch_count(detector)
            assert_arrays_close(scores, expected[detector], tolerance, detector, max_mismatch_count)


@pytest.mark.parametrize("case_name", SCORE_COMMANDS)
def test_score_json_matches(workspace, case_name):
    expected = load_expected_json("score")[case_name]
    assert_json_close(compute_score_json(workspace, case_name), expected, METRIC_TOLERANCE)
