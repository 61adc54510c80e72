"""Published directory layouts, labelled lists and labels tables."""

from pathlib import Path

import pytest
from image_files import load_dataset, write_files

from openset_oracle.featurestore import InputError

pytestmark = pytest.mark.usefixtures("in_empty_directory")


def get_rows(images):
    return {
        str(path): (str(origin), images.classes[label])
        for path, origin, label in zip(images.ids, images.origins, images.labels, strict=True)
    }


@pytest.mark.parametrize("mask_directory", ["ground_truth/crack", "test/ground_truth/crack", "masks"])
def test_masks_are_skipped(mask_directory):
    write_files(f"x/{name}/0.png" for name in ("train/good", "test/good", "test/crack", mask_directory))
    assert load_dataset("x").ids.tolist() == ["test/crack/0.png", "test/good/0.png", "train/good/0.png"]


def test_masks_beside_images_are_skipped_but_a_class_may_be_named_mask():
    write_files(f"x/{label}/{kind}/0.png" for label in ("mask", "none") for kind in ("images", "masks"))
    images = load_dataset("x")
    assert (images.ids.tolist(), images.groups) == (["mask/images/0.png", "none/images/0.png"], None)


def test_class_name_with_a_trailing_space_is_ambiguous():
    write_files(["x/cat/0.png", "x/cat /0.png", "x/dog/0.png"])
    with pytest.raises(InputError, match="both 'cat' and 'cat '"):
        load_dataset("x")


def test_tiny_imagenet_val_labels_come_from_the_annotations():
    write_files(f"x/{name}.JPEG" for name in ("train/n1/images/a", "train/n2/images/b", "test/images/c"))
    write_files(f"x/val/images/val_{index}.JPEG" for index in range(2))
    Path("x/wnids.txt").write_text("n1\nn2\n")
    Path("x/words.txt").write_text("n1\tfish, goldfish\nn2\tfrog\n")
    Path("x/val/val_annotations.txt").write_text("val_0.JPEG\tn2\t0\t0\t5\t5\nval_1.JPEG\tn1\t0\t1\t5\t6\n")
    assert get_rows(load_dataset("x")) == {
        "train/n1/images/a.JPEG": ("train", "n1"),
        "train/n2/images/b.JPEG": ("train", "n2"),
        "val/images/val_0.JPEG": ("val", "n2"),
        "val/images/val_1.JPEG": ("val", "n1"),
    }


def test_openood_lists():
    write_files(f"data/images_classic/{name}.png" for name in ("c/a", "c/b", "c/c", "svhn/d", "svhn/e"))
    lists = Path("data/benchmark_imglist/c")
    lists.mkdir(parents=True)
    (lists / "train_c.txt").write_text("c/b.png 0\nc/a.png 1\n")
    (lists / "test_c.txt").write_text("c/c.png 1\n")
    (lists / "test_svhn.txt").write_text("svhn/d.png -1\nsvhn/e.png -1\n")
    expected = {"a.png": ("train", "1"), "b.png": ("train", "0"), "c.png": ("test", "1")}
    assert get_rows(load_dataset(str(lists))) == expected
    unknown = load_dataset(str(lists / "test_svhn.txt"), require_classes=False)
    assert (unknown.name, unknown.ids.tolist()) == ("test_svhn", ["d.png", "e.png"])


@pytest.mark.parametrize(
    "table",
    [
        "file,label\n2.png,dog\n1.png,cat\n3.png,cat\n",
        "2.png,dog\n1.png,cat\n3.png,cat\n",
        "breed,id\ndog,2\ncat,1\ncat,3\n",
        ",img,age,label\n0,2.png,3,dog\n1,1.png,4,cat\n2,3.png,4,cat\n",
    ],
)
@pytest.mark.parametrize(("dataset", "directory"), [("x", ""), ("x", "jpeg/"), ("x/labels.csv", "images/")])
def test_flat_directory_with_a_labels_table(table, dataset, directory):
    write_files(f"x/{directory}{index}.png" for index in (1, 2, 3))
    Path("x/labels.csv").write_text(table)
    expected = {f"{directory}{index}.png": ("train", "dog" if index == 2 else "cat") for index in (1, 2, 3)}
    assert get_rows(load_dataset(dataset)) == expected


def test_table_gives_splits_and_groups():
    write_files(f"x/{index}.png" for index in range(3))
    Path("x/labels.csv").write_text(
        "path,label,patient_id,site,split\n0.png,a,7,s,train\n1.png,b,7,t,train\n2.png,a,8,u,test\n"
    )
    images = load_dataset("x")
    assert (images.groups.tolist(), images.origins.tolist()) == (["7", "7", "8"], ["train", "train", "test"])
    assert load_dataset("x", "site").groups.tolist() == ["s", "t", "u"]


def test_crossed_group_columns_require_a_selection():
    write_files(f"x/{index}.png" for index in range(3))
    Path("x/labels.csv").write_text("path,label,patient,session\n0.png,a,p,1\n1.png,b,p,2\n2.png,a,q,1\n")
    with pytest.raises(InputError, match="any of patient, session"):
        load_dataset("x")
    assert load_dataset("x", "patient").groups.tolist() == ["p", "p", "q"]


def test_table_beside_class_directories_gives_groups():
    write_files(f"x/{'ab'[index % 2]}/im{index}.png" for index in range(4))
    Path("x/metadata.csv").write_text(
        "image,lesion_id,patient_id\nim3,r,q\nim0,s,p\nim1,s,p\nim2,t,p\nim9,u,q\n"
    )
    assert load_dataset("x").groups.tolist() == ["p", "p", "p", "q"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("path,label\n0.png,a\n9.png,b\n", "there is no image '9.png'"),
        ("path,label\n0.png,a\n1.png,NA\n", "missing label"),
        ("path,label\n0.png,a\n0.png,b\n", "listed as a in train, and as b"),
        ("path,color,shape\n0.png,a,c\n1.png,b,d\n", "label column may be any of"),
        ("path,label\n0.png,0\n1.png,-1\n", "label -1"),
    ],
)
def test_invalid_table_is_rejected(table, message):
    write_files(["x/0.png", "x/1.png"])
    Path("x/labels.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        load_dataset("x")


def test_masks_named_after_an_image_are_skipped():
    write_files(f"x/{name}.png" for name in ("a/1", "a/1_mask", "a/1_mask_2", "b/face_mask", "b/1_mask"))
    assert load_dataset("x").ids.tolist() == ["a/1.png", "b/1_mask.png", "b/face_mask.png"]


def test_doubled_split_directories_are_not_classes():
    write_files(f"x/seg_{split}/seg_{split}/{label}/0.png" for split in ("train", "test") for label in "ab")
    images = load_dataset("x")
    assert (images.classes, images.groups) == (("a", "b"), None)
    assert get_rows(images)["seg_test/seg_test/b/0.png"] == ("test", "b")


def test_classes_may_be_named_mask_and_train():
    write_files(f"things/{name}/{index}.png" for name in ("bus", "mask", "train") for index in range(3))
    assert load_dataset("things").classes == ("bus", "mask", "train")
