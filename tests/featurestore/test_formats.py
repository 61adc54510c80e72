"""Import of sparse matrices, older AnnData files, Arrow's types, workbooks and MATLAB objects."""

import io
import struct
import uuid
from pathlib import Path

import anndata
import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
from helpers import compute_fingerprint

from openset_oracle.featurestore import InputError, import_features

X = np.random.default_rng(0).normal(size=(60, 6)).round(3).clip(0).astype("f4")
CODES = np.arange(60) % 3
NAMES = np.array(["bee", "cat", "dog"])
LABELS = NAMES[CODES]
FRAME = pd.DataFrame(X.astype("f8")).add_prefix("f").assign(label=LABELS)
VECTORS = pa.array(X.tolist())
MATLAB_OBJECT_ID = np.array([[0xDD000000, 2, 1, 1, 1, 1]], "u4")

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def assert_imports_rows(source, latents=X, **options):
    expected = import_features({"X": latents, "y": LABELS}, unknown_labels="dog")
    actual = import_features(source, unknown_labels="dog", **options)
    assert compute_fingerprint(actual) == compute_fingerprint(expected)


@pytest.mark.parametrize("matrix_type", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_sparse_anndata_matrix_is_preferred_to_spatial_coordinates(matrix_type, monkeypatch):
    monkeypatch.setattr("openset_oracle.featurestore.arrays._BLOCK_BYTES", 500)
    cells = anndata.AnnData(matrix_type(X), obsm={"spatial": X[:, :2] * 999})
    cells.obs["kind"] = LABELS
    cells.write_h5ad("cells.h5ad")
    assert_imports_rows("cells.h5ad", labels="obs/kind")


def test_sparse_matrices_are_read_from_every_container():
    matrix = scipy.sparse.csc_array(X.astype("f8"))
    scipy.sparse.save_npz("sparse.npz", matrix.tocoo())
    scipy.io.savemat("old.mat", {"X": matrix})
    with h5py.File("new.mat", "w") as file:
        file["X/data"], file["X/ir"], file["X/jc"] = matrix.data, matrix.indices, matrix.indptr.astype("u8")
        file["X"].attrs["MATLAB_sparse"] = np.uint64(60)
    for source in (matrix, scipy.sparse.dok_array(matrix), "sparse.npz", "old.mat", "new.mat"):
        assert_imports_rows(source, labels=LABELS)


def test_sparse_index_out_of_range_is_rejected():
    matrix = scipy.sparse.csr_array(X)
    with h5py.File("cells.h5ad", "w") as file:
        file["X/data"], file["X/indices"], file["X/indptr"] = matrix.data, matrix.indices + 1, matrix.indptr
        file["X"].attrs.update({"h5sparse_format": "csr", "h5sparse_shape": X.shape})
    with pytest.raises(InputError, match="damaged"):
        assert_imports_rows("cells.h5ad", labels=LABELS)


@pytest.mark.parametrize("version", ["0.6", "0.7"])
def test_categories_of_older_anndata_are_decoded(version):
    codes, latents = np.append(CODES, -1).astype("i1"), np.r_[X, X[:1] + 1]
    with h5py.File("cells.h5ad", "w") as file:
        if version == "0.7":
            file["obs/kind"], file["obsm/X_pca"] = codes, latents
            file["obs/__categories/kind"] = NAMES.astype("S")
        else:
            file["obs"] = np.rec.fromarrays([np.arange(61).astype("S"), codes], names="index,kind")
            file["obsm"] = latents.view([("X_pca", "f4", (6,))]).ravel()
            file["uns/kind_categories"] = NAMES.astype("S")
    options = {"labels": "obs/kind", "unknown_labels": "dog", "unlabelled": "drop", "ids": np.arange(61)}
    store = import_features("cells.h5ad:obsm/X_pca", **options)
    assert store.classes == tuple(NAMES)
    assert sum(map(len, store.splits.values())) == 60
    test_split = store.splits["test"]
    assert (test_split.labels == CODES[test_split.ids]).all()
    assert (store.read("test") == X[test_split.ids]).all()


def test_feather_json_lines_and_workbooks_give_the_same_store():
    FRAME.to_feather("table.feather")
    table = pa.table({"embedding": VECTORS, "label": LABELS})
    with pa.ipc.new_stream("table.arrow", table.schema) as writer:
        writer.write(table)
    table.to_pandas().to_json("table.jsonl", orient="records", lines=True, double_precision=15)
    with pd.ExcelWriter("table.xlsx", engine="xlsxwriter") as workbook:
        FRAME.to_excel(workbook, startrow=2, startcol=1, index=False)
        workbook.sheets["Sheet1"].write(0, 0, "Run 7")
        workbook.book.add_worksheet("Empty")
    for name in ("table.feather", "table.arrow", "table.jsonl", "table.xlsx"):
        assert_imports_rows(name)
        Path(name).write_bytes(Path(name).read_bytes()[:500])
        with pytest.raises(InputError, match=name):
            assert_imports_rows(name)


def test_workbook_with_several_sheets_is_rejected():
    with pd.ExcelWriter("table.xlsx", engine="xlsxwriter") as workbook:
        FRAME.to_excel(workbook, sheet_name="first")
        FRAME.to_excel(workbook, sheet_name="second")
    with pytest.raises(InputError, match=r"several sheets \(first, second\)"):
        assert_imports_rows("table.xlsx")


def test_metadata_files_in_a_directory_are_not_shards():
    Path("shards").mkdir()
    np.save("shards/0.npy", X)
    FRAME[["label"]].to_json("shards/metadata.jsonl", orient="records", lines=True)
    assert_imports_rows("shards", labels="shards/metadata.jsonl")


def test_tensor_column_is_read_if_it_holds_vectors():
    for name, shape in (("vectors", (60, 6)), ("maps", (60, 2, 3))):
        tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(shape))
        pq.write_table(pa.table({"embedding": tensors, "label": LABELS}), f"{name}.parquet")
    assert_imports_rows("vectors.parquet")
    with pytest.raises(InputError, match=r"tensor of shape \(2, 3\)"):
        assert_imports_rows("maps.parquet")


@pytest.mark.parametrize(
    ("id_type", "format_id"), [(pa.uuid(), str), (pa.binary(16), lambda value: value.hex)]
)
def test_binary_ids_are_read_as_text(id_type, format_id):
    ids = [uuid.UUID(int=2**127 + row) for row in range(60)]
    columns = {"id": pa.array([value.bytes for value in ids], id_type), "label": LABELS.astype("S")}
    pq.write_table(pa.table(columns | {"embedding": VECTORS}), "table.parquet")
    store = import_features("table.parquet", unknown_labels="dog")
    stored_ids = {value for split in store.splits.values() for value in split.ids}
    assert stored_ids == set(map(format_id, ids))


def test_binary_column_is_an_error_only_if_it_is_selected():
    np.save("latents.npy", X)
    pq.write_table(pa.table({"jpg": [b"\xff\xd8" * 99] * 60, "label": LABELS}), "table.parquet")
    assert_imports_rows("latents.npy", labels="table.parquet:label")
    with pytest.raises(InputError, match="jpg contains binary data"):
        assert_imports_rows("latents.npy", labels="table.parquet:jpg")


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_float8_safetensors_are_read(dtype):
    safetensors.numpy.save_file({"features": X.astype(dtype)}, "features.safetensors")
    assert_imports_rows("features.safetensors", X.astype(dtype).astype("f4"), labels=LABELS)


def write_matlab_5_categorical(path):
    def pack_element(type_code, data):
        return struct.pack("<II", type_code, len(data)) + data + bytes(-len(data) % 8)

    scipy.io.savemat(object_id := io.BytesIO(), {"id": MATLAB_OBJECT_ID.T})
    scipy.io.savemat(contents := io.BytesIO(), {"X": X})
    opaque_flags = pack_element(6, struct.pack("<II", 17, 0))
    names = b"".join(pack_element(1, name) for name in (b"y", b"MCOS", b"categorical"))
    variable = pack_element(14, opaque_flags + names + object_id.getvalue()[128:])
    Path(path).write_bytes(contents.getvalue() + variable)


def write_matlab_73_categorical(path):
    with h5py.File(path, "w") as file:
        file["X"], file["y"] = X.T, MATLAB_OBJECT_ID
        file["X"].attrs["MATLAB_class"] = np.bytes_("single")
        file["y"].attrs.update({"MATLAB_class": np.bytes_("categorical"), "MATLAB_object_decode": 3})


@pytest.mark.parametrize("write_file", [write_matlab_5_categorical, write_matlab_73_categorical])
def test_matlab_object_is_rejected_with_its_class(write_file):
    write_file("data.mat")
    with pytest.raises(InputError, match=r"y is a MATLAB categorical object.*cellstr"):
        assert_imports_rows("data.mat")
    assert_imports_rows("data.mat", labels=LABELS)
