"""Synthetic rows, saved in the layout of each source in docs/features.md."""

import pickle
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.torch
import scipy.io
import torch
from helpers import make_dump

CLASS_NAMES = np.array(["cat", "dog", "fox", "owl", "yak"])


def _make_subsets(width=12):
    """Return (latents, labels) of the train, val, known test and unknown test rows, and then the head.

    The latents are exactly representable in bfloat16.
    """
    dump = make_dump(width=width, separation=3.0)

    def select_rows(split, is_known):
        latents = torch.tensor(dump[f"{split}_latents"]).bfloat16().float().numpy()
        labels = dump[f"{split}_labels"]
        mask = (labels < 3) == is_known
        return latents[mask], labels[mask]

    known_subsets = [select_rows(split, is_known=True) for split in ("train", "val", "test")]
    return *known_subsets, select_rows("test", is_known=False), (dump["head_weight"], dump["head_bias"])


def _concatenate(*subsets):
    latents, labels = zip(*subsets, strict=True)
    return np.concatenate(latents), np.concatenate(labels)


def save_openood():
    train, val, test, unknown, _ = _make_subsets()
    for name, (latents, labels) in {
        "train": train,
        "val": val,
        "test": test,
        "svhn": (unknown[0], [-1] * 80),
    }.items():
        np.savez(name, feat_list=latents, label_list=labels)
    return train, val, test, unknown


def save_knn_ood():
    train, _, test, unknown, (weight, bias) = _make_subsets()
    for name, (latents, labels) in {"in_train": train, "in_val": test, "SVHN": unknown}.items():
        parts = [latents.T, (latents @ weight.T + bias).T]
        if name != "SVHN":
            parts.append(labels.astype(float))
        array = np.empty(len(parts), object)
        for index, part in enumerate(parts):
            array[index] = part
        np.save(name, array)
    return train, test, unknown


def save_knn_ood_imagenet():
    train, _, test, unknown, _ = _make_subsets(2048)
    for name, (latents, labels) in {"train": train, "val": test, "places": unknown}.items():
        Path(name).mkdir()
        latents.astype(float).tofile(f"{name}/feat.mmap")
        labels.astype(float).tofile(f"{name}/label.mmap")
    return train, test, unknown


def save_vim():
    train, _, test, unknown, head = _make_subsets()
    for name, (latents, labels) in {"train": train, "val": test, "texture": unknown}.items():
        Path(f"{name}.pkl").write_bytes(pickle.dumps(latents))
        lines = [f"n0{label}/{row}.JPEG {label}\n" for row, label in enumerate(labels)]
        Path(f"{name}.txt").write_text("".join(lines))
    Path("fc.pkl").write_bytes(pickle.dumps(list(head)))
    return train, test, unknown


def save_dino():
    train, _, test, unknown, _ = _make_subsets()
    for name, (latents, labels) in {"train": train, "test": _concatenate(test, unknown)}.items():
        torch.save(torch.tensor(latents).bfloat16().requires_grad_(), f"{name}feat.pth")
        torch.save(torch.tensor(labels), f"{name}labels.pth")
    return train, test, unknown


def save_state_dict():
    train, _, test, unknown, (weight, bias) = _make_subsets()
    tensors = {}
    for name, (latents, labels) in {"train": train, "test": _concatenate(test, unknown)}.items():
        tensors |= {
            f"{name}_features": torch.tensor(latents).bfloat16(),
            f"{name}_labels": torch.tensor(labels),
        }
    safetensors.torch.save_file(tensors, "features.safetensors")
    layers = {"fc.weight": weight, "fc.bias": bias, "mlp.weight": np.eye(12), "mlp.bias": np.ones(12)}
    state_dict = {key: torch.tensor(values) for key, values in layers.items()}
    torch.save({"epoch": 3, "state_dict": state_dict}, "model.pt")
    return train, test, unknown


def save_odds():
    train, _, _, unknown, _ = _make_subsets()
    latents, labels = _concatenate(train, unknown)
    scipy.io.savemat("cardio.mat", {"X": latents.astype(float), "y": (labels > 2).astype(float)[:, None]})
    return train, unknown


def save_clam():
    train, _, _, unknown, _ = _make_subsets()
    Path("h5_files").mkdir()
    slides = np.split(_concatenate(train, unknown)[0], 20)
    for number, latents in enumerate(slides):
        with h5py.File(f"h5_files/slide_{number}.h5", "w") as file:
            file.create_dataset("features", data=latents, chunks=(1, 12), maxshape=(None, 12))
            file["coords"] = np.ones((len(latents), 2), int)
    slide_ids = [f"slide_{number}.svs" for number in range(21)]
    table = pd.DataFrame({"slide_id": slide_ids, "diagnosis": ["normal"] * 12 + ["tumour"] * 9})
    table[::-1].to_csv("slides.csv")
    return train, unknown


def save_clip_retrieval():
    train, _, _, unknown, _ = _make_subsets()
    latents, labels = _concatenate(train, unknown)
    Path("img_emb").mkdir()
    Path("metadata").mkdir()
    for number, rows in enumerate(np.array_split(np.arange(200), 12)):
        np.save(f"img_emb/img_emb_{number}.npy", latents[rows].astype("f2"))
        pd.DataFrame({"image_path": rows.astype(str), "label": CLASS_NAMES[labels[rows]]}).to_parquet(
            f"metadata/metadata_{number:02}.parquet"
        )
    return train, unknown


def save_hugging_face():
    train, val, test, unknown, _ = _make_subsets()
    Path("data").mkdir()
    features = '{"info": {"features": {"label": {"names": ["cat", "dog", "fox", "owl", "yak"]}}}}'
    files = {
        "train-00000-of-00001": train,
        "validation-00000-of-00001": val,
        "test-00000-of-00002": test,
        "test-00001-of-00002": unknown,
    }
    for name, (latents, labels) in files.items():
        columns = {"image": [{"bytes": b"x"}] * len(labels), "label": labels, "embedding": latents.tolist()}
        pq.write_table(pa.table(columns, metadata={"huggingface": features}), f"data/{name}.parquet")
    return train, val, test, unknown


def save_anndata():
    train, val, _, unknown, _ = _make_subsets()
    latents, labels = _concatenate(train, unknown, val)
    types = pd.Categorical.from_codes(
        np.where(np.arange(len(labels)) < 200, labels, -1), ["T", "B", "NK", "DC", "Mono"]
    )
    cells = pd.DataFrame({"cell_type": types}, index=[f"cell{row}" for row in range(len(labels))])
    counts = scipy.sparse.csr_matrix(np.ones((len(labels), 30)))
    anndata.AnnData(counts, cells, obsm={"X_pca": latents, "X_umap": latents[:, :2]}).write_h5ad("cells.h5ad")
    return train, unknown


def save_spreadsheet():
    train, _, _, unknown, _ = _make_subsets()
    latents, labels = _concatenate(train, unknown)
    pd.DataFrame(latents).assign(label=CLASS_NAMES[labels]).to_csv("table.csv")
    return train, unknown


def save_tensorboard():
    train, _, _, unknown, _ = _make_subsets()
    latents, labels = _concatenate(train, unknown)
    np.savetxt("tensors.tsv", latents, delimiter="\t")
    Path("metadata.tsv").write_text("\n".join(CLASS_NAMES[labels]) + "\n")
    return train, unknown


# In the order of the docs. Each returns the subsets that the store must contain, the unknown rows last.
SOURCES = [
    save_openood,
    save_knn_ood,
    save_knn_ood_imagenet,
    save_vim,
    save_dino,
    save_state_dict,
    save_odds,
    save_clam,
    save_clip_retrieval,
    save_hugging_face,
    save_anndata,
    save_spreadsheet,
    save_tensorboard,
]
