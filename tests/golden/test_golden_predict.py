"""The JSON of `oracle predict` matches the recorded outputs."""

import pytest
from golden_cases import PREDICT_COMMANDS, compute_predict_json, get_predict_tolerance
from golden_support import assert_json_close, create_workspace, load_expected_json


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return create_workspace(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("case_name", PREDICT_COMMANDS)
def test_predict_json_matches(workspace, case_name):
    expected = load_expected_json("predict")[case_name]
    assert_json_close(compute_predict_json(workspace, case_name), expected, get_predict_tolerance(case_name))
