"""`resolve_key` and `ImportPlan`, without writing a store."""

from dataclasses import FrozenInstanceError, replace

import numpy as np
import pandas as pd
import pytest
from helpers import X, Y, compute_fingerprint
from numpy.testing import assert_array_equal

from openset_oracle.featurestore import InputError, import_features
from openset_oracle.featurestore.arrays import Array
from openset_oracle.featurestore.importing.builder import ImportPlanBuilder
from openset_oracle.featurestore.importing.class_assignment import ClassOptions
from openset_oracle.featurestore.importing.execution import execute_plan
from openset_oracle.featurestore.importing.files import SourceFileCache
from openset_oracle.featurestore.importing.keys import resolve_key
from openset_oracle.featurestore.importing.roles import KeyQuery

ROW_IDS = np.array([f"img{row}" for row in range(300)])
REVERSED_ROWS = np.arange(300)[::-1]
WEIGHT, BIAS = X[:2], X[0, :2]

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def open_source_file(arrays):
    ((file, _),) = SourceFileCache().resolve_reference(arrays, "the input")
    return file


def build_plan(source, **references):
    builder = ImportPlanBuilder(SourceFileCache())
    builder.add_source(source)
    builder.bind_roles(dict.fromkeys(["labels", "logits", "ids", "groups"]) | references)
    return builder.build_plan(ClassOptions(known="0,1"))


@pytest.mark.parametrize(
    ("arrays", "role", "query", "required", "expected_key"),
    [
        ({"a": X, "features": X}, "latents", KeyQuery(), True, "features"),
        ({"a": X, "logits": X, "y": Y}, "latents", KeyQuery(), True, "a"),
        ({"X_train": X, "X_test": X}, "latents", KeyQuery(split="test"), True, "X_test"),
        ({"y_train": Y, "y_test": Y}, "labels", KeyQuery(split="test"), False, "y_test"),
        ({"kind": Y}, "labels", KeyQuery(), True, "kind"),
        ({"x": X, "kind": Y}, "labels", KeyQuery(size=300, related_key="x"), False, None),
        ((X, REVERSED_ROWS, Y), "labels", KeyQuery(size=300, related_key="0"), False, "2"),
        ((REVERSED_ROWS, Y), "labels", KeyQuery(), True, "1"),
        ({"ids": Y[:5], "path": ROW_IDS, "id": Y}, "ids", KeyQuery(size=300), False, "path"),
        ({"a": WEIGHT.T, "b": WEIGHT}, "head", KeyQuery(size=6), True, "b"),
        (
            {"a.weight": WEIGHT, "fc.weight": WEIGHT},
            "head",
            KeyQuery(size=6, key_filter="a"),
            True,
            "a.weight",
        ),
        ({"fc.weight": WEIGHT, "bias": BIAS}, "bias", KeyQuery(size=2, related_key="fc.weight"), False, None),
        ({"w": WEIGHT, "b": BIAS}, "bias", KeyQuery(size=2, related_key="w"), False, "b"),
        ({"id": Y, "age": Y, "mine": Y}, "scores", KeyQuery(related_key="Mine"), True, "mine"),
        ({"id": Y, "knn_score": Y}, "scores", KeyQuery(related_key="mine"), True, "knn_score"),
    ],
)
def test_key_is_inferred_from_role_name_and_shape(arrays, role, query, required, expected_key):
    selection = resolve_key(open_source_file(arrays), role, query=query, required=required)
    assert (selection and selection.key) == expected_key


@pytest.mark.parametrize(
    ("key", "expected_key"), [("other", "other"), ("OTHER", "other"), ("pca", "obsm/pca"), ("z", "z_test")]
)
def test_explicit_key_overrides_inference(key, expected_key):
    file = open_source_file({"features": X, "other": X, "obsm": {"pca": X}, "z_test": X})
    assert resolve_key(file, "latents", key, KeyQuery(split="test"), required=True).key == expected_key


@pytest.mark.parametrize(
    ("role", "array", "option"),
    [
        ("latents", X, "--latents"),
        ("labels", Y, "--labels"),
        ("logits", X, "--logits"),
        ("ids", Y, "--ids"),
        ("groups", Y, "--group"),
        ("split", Y, "--split"),
        ("scores", Y, "--scores"),
        ("head", WEIGHT, "--head"),
        ("bias", X[0], "--bias"),
        ("classes", Y, "--classes"),
    ],
)
def test_errors_name_the_candidates_and_the_option(role, array, option):
    file, query = open_source_file({"p": array, "q": array}), KeyQuery(size=6)
    with pytest.raises(InputError, match=rf"several candidates .*: p \(.*\), q \(.*\)\. .*{option} "):
        resolve_key(file, role, query=query, required=True)
    with pytest.raises(InputError, match=rf"no array 'r' .*: p \(.*\), q \(.*\)\. .*{option} "):
        resolve_key(file, role, "r", query, required=True)


def test_plan_records_roles_splits_unused_keys_and_diagnostics():
    source = {"emb": X, "y": Y, "path": ROW_IDS, "age": Y, "fc_weight": WEIGHT.T, "fc_bias": BIAS}
    plan = build_plan(source)
    (row_source,) = plan.sources
    assert [shard.key for shard in row_source.shards] == ["emb"]
    bound_keys = {role: binding.selections[0].key for role, binding in row_source.bindings.items()}
    assert bound_keys == {"labels": "y", "ids": "path"}
    assert (plan.head.weight.key, plan.head.bias.key, plan.head.is_transposed) == (
        "fc_weight",
        "fc_bias",
        True,
    )
    assert (plan.classes.names, plan.classes.known) == (("0", "1", "2"), (0, 1))
    row_counts = {name: split.row_mask.sum() for name, split in plan.splits.items()}
    assert row_counts == {"train": 120, "val": 90, "test": 90}
    assert [(diagnostic.code, diagnostic.parameters) for diagnostic in plan.diagnostics] == [
        ("splits-drawn", {"seed": 0}),
        ("unused-keys", {"keys": ("age",)}),
    ]


@pytest.mark.parametrize(
    ("source", "labels", "expected_rows"),
    [
        ({"x": X, "y": Y}, None, None),
        (X, Y, None),
        ({"x": X, "id": ROW_IDS}, {"": {"path": ROW_IDS[::-1], "y": Y[::-1]}}, REVERSED_ROWS),
        (pd.DataFrame(X), pd.Series(Y)[::-1], REVERSED_ROWS),
    ],
)
def test_plan_records_the_join(source, labels, expected_rows):
    binding = build_plan(source, labels=labels).sources[0].bindings["labels"]
    assert_array_equal(binding.row_indexes, expected_rows)
    assert_array_equal(binding.values, Y)


def test_plan_records_a_join_by_file_name():
    for index, rows in enumerate(np.split(X, 3)):
        np.save(f"s{index}", rows)
    table = pd.DataFrame({"slide": ["s2", "s0", "s1"], "label": [2, 0, 1]})
    binding = build_plan("s*.npy", labels=table).sources[0].bindings["labels"]
    assert_array_equal(binding.row_indexes, np.repeat([1, 2, 0], 100))


def test_logits_are_joined_by_id_during_execution():
    logits = {"": {"id": ROW_IDS[::-1], "logits": X[::-1, :2]}}
    plan = build_plan({"x": X, "y": Y, "id": ROW_IDS}, logits=logits)
    assert_array_equal(plan.sources[0].bindings["logits"].row_indexes, REVERSED_ROWS)
    store = execute_plan(plan)
    assert_array_equal(store.read("test", "logits"), store.read("test")[:, :2])


def test_array_that_one_source_lacks_is_omitted_from_its_split():
    builder = ImportPlanBuilder(SourceFileCache())
    builder.add_split({"x": X, "logits": X}, "train")
    builder.add_split({"x": X + 1, "logits": X}, "test")
    builder.add_unknowns({"far": X + 2})
    builder.bind_roles({"logits": None})
    plan = builder.build_plan()
    assert plan.splits["train"].array_roles == ("logits", "latents")
    assert (plan.splits["test"].array_roles, plan.splits["test"].source_indexes) == (("latents",), (1, 2))
    assert [diagnostic.code for diagnostic in plan.diagnostics] == ["array-omitted", "no-labels"]


def test_planning_reads_no_matrix_and_execution_reads_only_the_head():
    read_names = []

    def track_reads(name, values):
        def iter_blocks():
            read_names.append(name)
            yield values

        return replace(Array.from_values(values, name), source=iter_blocks)

    source = {"latents": X, "logits": X[:, :2], "head_weight": WEIGHT, "labels": Y}
    plan = build_plan({name: track_reads(name, values) for name, values in source.items()})
    assert read_names == ["labels"]
    execute_plan(plan)
    assert read_names == ["labels", "head_weight"]


def test_plan_is_immutable_and_can_be_executed_twice():
    plan = build_plan(X, labels=Y)
    (row_source,) = plan.sources
    with pytest.raises(AttributeError):
        plan.seed = 1
    with pytest.raises(FrozenInstanceError):
        row_source.split = "train"
    for mapping in (plan.splits, row_source.bindings):
        with pytest.raises(TypeError):
            mapping["other"] = None
    for vector in (
        plan.classes.labels,
        plan.ids,
        plan.splits["test"].row_mask,
        row_source.get_values("labels"),
    ):
        with pytest.raises(ValueError, match="read-only"):
            vector[0] = 0
    expected = compute_fingerprint(import_features(X, labels=Y, known="0,1", head="none"))
    assert compute_fingerprint(execute_plan(plan)) == compute_fingerprint(execute_plan(plan)) == expected
