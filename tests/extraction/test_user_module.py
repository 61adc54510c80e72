"""`extract` with a user's module and DataLoaders."""

import pytest
import torch
from extraction_support import COLORS, write_rectangular_images
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from openset_oracle.featurestore import InputError, open_store
from openset_oracle.scoring import score
from openset_oracle.training import extract

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def get_tensors(dump, split):
    return torch.tensor(dump[f"{split}_latents"]), torch.tensor(dump[f"{split}_labels"])


def create_loaders(dump, **options):
    return {
        split: DataLoader(TensorDataset(*get_tensors(dump, split)), 32, **options)
        for split in ("train", "val", "test")
    }


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(12, 20), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(20, 3), nn.LogSoftmax(1)
    )


@torch.no_grad()
def test_classifier_is_detected_and_the_module_is_restored(model, dump):
    inputs, _ = get_tensors(dump, "test")
    store = open_store(extract(model, create_loaders(dump), "run.h5", unknown={"far": [inputs[:7] * 9]}))
    assert model.training
    assert not any(layer._forward_hooks for layer in model)
    assert_allclose(store.read("test")[:-7], model[:2](inputs), atol=1e-6)
    assert_array_equal(store.head.weight, model[3].weight)
    assert store.classes[-1] == "far"


@torch.no_grad()
def test_named_layer_is_copied_before_an_in_place_activation_and_gets_a_head(model, dump):
    store = open_store(extract(model, create_loaders(dump), "run.h5", layer="0"))
    assert_allclose(store.read("test"), model[0](get_tensors(dump, "test")[0]), atol=1e-6)
    assert score(store, "max-logit").analyses[0].accuracy > 0.9


def test_rows_of_a_single_loader_are_assigned_to_splits(model, dump):
    store = open_store(extract(model[:2], create_loaders(dump)["test"], "run.h5", known=[0, 1]))
    assert {name: len(split) for name, split in store.splits.items()} == {"train": 48, "val": 76, "test": 76}


def test_classifier_of_every_class_is_rejected(dump):
    with pytest.raises(InputError, match="a logit for each of the 5 classes"):
        extract(nn.Linear(12, 5), create_loaders(dump), "run.h5")
    with pytest.raises(InputError, match="a logit for each of the 5 classes"):
        extract(nn.Linear(12, 5), [get_tensors(dump, "test")], "run.h5", known=[0])


def test_image_folder_labels_are_matched_by_class_name():
    def create_loader(root, colors):
        transform = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])
        return DataLoader(ImageFolder(write_rectangular_images(root, colors), transform), 4)

    loaders = {
        "test": create_loader("b", COLORS),
        "train": create_loader("aa", {name: COLORS[name] for name in ("green", "red")}),
    }
    analysis = score(extract(nn.Identity(), loaders, "run.h5"), "max-logit").analyses[0]
    assert (analysis.known, analysis.accuracy) == (["green", "red"], 1)
    assert set(analysis.labels[analysis.is_unknown]) == {"blue"}


def test_dictionary_batches_and_a_float64_module_are_accepted(dump):
    inputs, labels = get_tensors(dump, "test")
    batches = [{"label": labels, "image": inputs}]
    store = open_store(extract(nn.Linear(12, 7).double(), batches, "run.h5", known=[0, 1], layer="output"))
    assert (store.width, len(store.classes)) == (7, 5)


def test_invalid_loaders_are_rejected(dump):
    inputs, labels = get_tensors(dump, "test")
    first_dataset, second_dataset = TensorDataset(inputs, labels), TensorDataset(inputs, labels)
    first_dataset.classes, second_dataset.classes = list("abcde"), list("vwxyz")
    for loader, message in [
        (create_loaders(dump, drop_last=True), "drop_last"),
        ([(inputs, labels, labels)], r"must yield \(inputs, labels\)"),
        (first_dataset, "Wrap it in a DataLoader"),
        (DataLoader(first_dataset + second_dataset), "ConcatDataset"),
        ([], "yields no rows"),
    ]:
        with pytest.raises(InputError, match=message):
            extract(nn.Identity(), loader, "run.h5")


def test_data_set_with_classes_may_yield_their_names_as_labels(dump):
    inputs, labels = get_tensors(dump, "test")
    loader = DataLoader([(row, "abcde"[label]) for row, label in zip(inputs, labels, strict=True)], 50)
    loader.classes = list("abcde")
    assert open_store(extract(nn.Identity(), loader, "run.h5", known="a,b")).classes == tuple("abcde")
