import os
import re
import shutil
import unicodedata

import pytest
from PIL import Image

from actfuse_training.data import DataError, ReadOptions, load_dataset
from actfuse_training.data.layout import is_held_out_split
from actfuse_training.data.validation import with_validation

TRAIN = {"train/cat/1.png": 100, "train/dog/1.png": 200}


def nested(outer, inner):
    return [f"{a}/{b}/1.png" for a in outer.split() for b in inner.split()]


@pytest.mark.parametrize("name", ["val", "valid", "Validation", "test", "TEST"])
def test_a_lone_held_out_split_is_the_test_split(name, make_tree, contents):
    data = load_dataset(make_tree(TRAIN | {f"{name}/dog/1.png": 201}))
    assert data.val is None
    assert contents(data, data.test) == [("dog", 201)]  # and keeps its label with cat absent


def test_val_beside_test_is_a_validation_split(pets, make_tree, contents):
    data = load_dataset(make_tree({"val/dog/1.png": 202}))
    assert contents(data, data.val) == [("dog", 202)]
    assert contents(data, data.test) == [("cat", 101), ("dog", 201)]


def test_a_class_absent_from_train_shifts_no_label(pets, make_tree, contents, capsys):
    data = load_dataset(make_tree({"test/ant/1.png": 70}))
    assert contents(data, data.train) == [("cat", 100), ("dog", 200)]
    assert contents(data, data.test) == [("ant", 70), ("cat", 101), ("dog", 201)]
    assert "no training images for 'ant'" in capsys.readouterr().err


def test_an_unlabelled_test_folder_is_skipped(make_tree, contents, capsys):
    data = load_dataset(make_tree(TRAIN | {"val/cat/1.png": 102, "test/1.png": 9}))
    assert contents(data, data.test) == [("cat", 102)]
    assert "test: it has no images in class folders" in capsys.readouterr().err


@pytest.mark.parametrize("above", ["", "train/"])
def test_without_a_test_split_a_fixed_fifth_of_each_class_is_held_out(above, make_tree, contents):
    sizes = {"a": range(100, 130), "b": range(130, 140), "c": range(140, 142), "d": [150]}
    levels = {f"{above}{name}/{i}.png": i for name, members in sizes.items() for i in members}
    data = load_dataset(make_tree(levels))
    assert data.test.labels.tolist() == [0] * 6 + [1] * 2 + [2]
    everything = sorted(contents(data, data.train) + contents(data, data.test))
    assert everything == [(name, i) for name, members in sizes.items() for i in members]
    assert load_dataset(make_tree(levels, root="moved")).fingerprint == data.fingerprint


@pytest.mark.parametrize(
    "names",
    [
        ("bus", "test tube", "train"),
        ("invalid", "valid"),
        ("mask", "no_mask"),
        ("cat_images", "dog_images"),
        ("0", "1"),
        ("class_0", "grade 1"),
        ("banana split", "contest", "strain"),
    ],
)
def test_classes_whose_names_resemble_other_folders(names, make_tree):
    root = make_tree({f"{name}/{i}.png": 99 + i for name in names for i in range(2)})
    assert load_dataset(root).classes == names


def test_a_folder_of_one_name_in_every_class_is_no_ambiguity(make_tree):
    root = make_tree({f"{name}/images/{i}.png": 99 + i for name in "ab" for i in range(2)})
    assert load_dataset(root).classes == ("a", "b")


@pytest.mark.parametrize(
    ("level", "expected"),
    [
        (1, [("fold_0", 0), ("fold_0", 1), ("fold_1", 2), ("fold_1", 3)]),
        (2, [("cat", 0), ("cat", 2), ("dog", 1), ("dog", 3)]),
    ],
)
def test_the_class_level_settles_an_ambiguity(level, expected, make_tree, contents):
    root = make_tree({name: i for i, name in enumerate(nested("fold_0 fold_1", "cat dog"))})
    data = load_dataset(root, options=ReadOptions(class_level=level))
    assert sorted(contents(data, data.train) + contents(data, data.test)) == expected


def test_copies_of_training_images_are_not_test_images(pets, make_tree, contents, capsys):
    make_tree({"test/cat/copy.png": 100, "val/dog/copy.png": 200, "val/dog/1.png": 202})
    data = load_dataset(pets)
    assert contents(data, data.test) == [("cat", 101), ("dog", 201)]
    assert contents(data, data.val) == [("dog", 202)]
    assert "leaving out 1 of the 3 test images" in capsys.readouterr().err
    assert len(load_dataset(pets, options=ReadOptions(data_version=1)).test) == 3


def test_one_error_lists_every_damaged_image(pets):
    bad = [pets / name for name in ("test/dog/0.png", "train/cat/0.jpg", "train/dog/0.heic")]
    for path in bad:
        path.touch()
    with pytest.raises(DataError, match="3 images cannot be used") as caught:
        load_dataset(pets)
    assert re.findall("cannot read (.*?):", str(caught.value)) == list(map(str, bad))


def test_clutter_and_spelling_change_nothing(make_tree, capsys):
    cafe = "café [b]au lait"
    clean = {f"train/{cafe}/a.png": 100, "train/tea/a.png": 200, f"test/{cafe}/a.png": 101}
    messy = {
        f"Train/{cafe}/día 1/A b.PNG": 100,
        "Train/tea/a.BMP": 200,
        f"test/{unicodedata.normalize('NFD', cafe)}/a.png": 101,
        "Train/.ipynb_checkpoints/a.png": 1,
        "Train/tea/@eaDir/a.png": 2,
        "__MACOSX/Train/a.png": 3,
        "preview.png": 4,
    }
    root = make_tree(messy, root="my photos")
    (root / "test/tea").mkdir()
    for name in (".DS_Store", "tea/._a.jpg", "tea/Thumbs.db", "tea/notes.txt"):
        (root / "Train" / name).write_bytes(b"junk")
    assert load_dataset(root).fingerprint == load_dataset(make_tree(clean)).fingerprint
    assert re.search(r"skipped 1 file.*notes\.txt", capsys.readouterr().err)


def test_a_name_that_is_not_utf8_stays_printable(pets):
    shutil.copytree(pets / "train/cat", pets / "train" / os.fsdecode(b"\xe9t\xe9"))
    assert load_dataset(pets).classes[0].encode() == rb"\xe9t\xe9"


@pytest.mark.parametrize(
    ("side", "colour", "size", "style"),
    [
        (8, "grey", 8, "digits"),
        (16, "red", 16, "digits"),
        (28, "grey", 32, "digits"),
        (32, "red", 32, "cifar"),
        (64, "grey", 64, "cifar"),
        (300, "red", 64, "cifar"),
    ],
)
def test_the_default_size_and_style_suit_the_images(side, colour, size, style, pets):
    for path in pets.rglob("*.png"):
        Image.new("RGB", (side, side + 5), colour).save(path)
    data = load_dataset(pets)
    assert (data.train.images.shape, data.style) == ((2, 3, size, size), style)
    assert load_dataset(pets, options=ReadOptions(smallest_size=32)).img_size == max(size, 32)
    assert load_dataset(pets, img_size=256).img_size == 256


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("archive/pets/train", "archive/pets/test"),
        ("training_set", "test_set"),
        ("train/train", "test/test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("dataset/TrainSet", "dataset/val"),
    ],
)
def test_other_spellings_of_the_splits(train, test, pets, make_tree):
    levels = {f"{train}/cat/1.png": 100, f"{train}/dog/1.png": 200}
    root = make_tree(levels | {f"{test}/cat/1.png": 101, f"{test}/dog/1.png": 201}, root="other")
    assert load_dataset(root).fingerprint == load_dataset(pets).fingerprint
    assert is_held_out_split(root / test) and not is_held_out_split(root / train)


def test_a_wrapper_or_a_second_test_folder_changes_nothing(pets, make_tree):
    levels = {f"{name}/{i}.png": 10 * i + len(name) for name in ("a", "bb") for i in range(9)}
    inner = make_tree(levels, root="wrapper/inner")
    assert load_dataset(inner.parent).fingerprint == load_dataset(inner).fingerprint
    before = load_dataset(pets).fingerprint
    assert load_dataset(make_tree({"test2/cat/1.png": 7})).fingerprint == before


@pytest.mark.parametrize(
    ("names", "labels", "used"),
    [
        ("1.png 2.png", None, 2),
        ("1.png 2019/2.png 2019/may/3.png", None, 3),
        ("images/1.png thumbnails/1.png", None, 2),
        ("train/1.png train/2.png test/1.png", None, 2),
        ("a/1.png a/2.png b/1.png b/2.png", "none", 4),
    ],
)
def test_dino_takes_any_tree_but_not_its_test_folder(names, labels, used, make_tree):
    root = make_tree({name: level for level, name in enumerate(names.split())})
    data = load_dataset(root, options=ReadOptions(labels=labels, takes_unlabelled=True))
    assert data.train.images[:, 0, 0, 0].tolist() == list(range(used))
    assert (data.classes, len(data.test), len(data.train.labelled())) == ((), 0, 0)


def test_a_validation_split_takes_a_part_of_each_class(make_tree, contents):
    levels = {f"train/{'ab'[i >= 20]}/{i}.png": i for i in range(30)} | {"test/a/0.png": 99}
    whole = load_dataset(make_tree(levels))
    data = with_validation(whole, 0.2)
    assert data.val.labels.tolist() == [0] * 4 + [1] * 2 and data.test is whole.test
    together = contents(data, data.train) + contents(data, data.val)
    assert sorted(together) == contents(whole, whole.train)
    assert data.fingerprint not in (whole.fingerprint, with_validation(whole, 0.1).fingerprint)
    with pytest.raises(DataError, match="has a validation split"):
        with_validation(data, 0.2)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png"], "has no class folders"),
        (["train/1.png", "test/1.png"], "has no class folders"),
        (["train/only/a/1.png", "train/only/b/1.png"], "one class to train on, 'only'"),
        ([*TRAIN, *nested("test_1 test_2", "cat")], "could each be the test split"),
        (["a/1.png", "b/1.png"], "leaves none to test on"),
        (["val/a/1.png", "test/a/1.png"], "no train folder"),
        ([*TRAIN, "val/cat/1.png", "valid/cat/1.png"], "could each be the val split"),
        ([*TRAIN, "eval/cat/1.png"], "eval could be a split or a class"),
        (["seg_train/a/1.png", "TestSet/a/1.png"], "could be splits or classes"),
        (["train_images/1.png", "test_images/1.png"], "could be splits or classes"),
        (["train_images/1.png", "test/1.png"], "could be splits or classes"),
        (["trainA/1.png", "testA/1.png"], "could be splits or classes"),
        (["train_cat/1.png", "train_dog/1.png", "val_cat/1.png"], "could be splits or classes"),
        (nested("fold_0 fold_1", "cat dog"), "classes could be at either level"),
        (nested("train/clinic train/ward", "cat dog"), "classes could be at either level"),
        (nested("cat dog", "train test"), "classes could be at either level"),
        (nested("covid normal", "images masks"), "classes could be at either level"),
        (["p1/benign/1.png", "p2/malign/1.png", "p3/benign/1.png"], "at either level"),
        (["fold_0/1.png", "fold_1/1.png"], "fold_0 does not look like a class"),
        (["HAM_images_part_1/1.png", "HAM_images_part_2/1.png"], "does not look like a class"),
        (["images/1.png", "masks/1.png"], "images does not look like a class"),
        (nested("train test", "images masks"), "images does not look like a class"),
        (["cat/1.png", "dog/1.png", "test/1.png"], "test does not look like a class"),
        ([*TRAIN, "train/Unlabeled/1.png"], "Unlabeled does not look like a class"),
        ([*TRAIN, "test/cat/1.png", "test/unlabelled/1.png"], "does not look like a class"),
        ([*TRAIN, "test/cat/1.png", "test/2.png"], r"2\.png has no class"),
        ([*TRAIN, "test/Cat/1.png"], "is 'Cat' in test the class 'cat' in train"),
        ([*TRAIN, "val/images/1.png"], "no class in val, such as 'images', is in train"),
        ([*TRAIN, "train/cat/" + "d/" * 17 + "1.png"], "over 16 folders deep"),
    ],
)
def test_an_unclear_layout_is_refused(names, message, make_tree):
    with pytest.raises(DataError, match=message):
        load_dataset(make_tree(dict.fromkeys(names, 99)))


@pytest.mark.parametrize("split", ["train", "test"])
def test_an_empty_class_is_named(split, pets):
    (pets / split / "eel").mkdir()
    with pytest.raises(DataError, match=r"eel.* has no images"):
        load_dataset(pets)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("empty.jpg", lambda path, png: path.touch(), "damaged or not an image"),
        ("cut.png", lambda path, png: path.write_bytes(png[:50]), "truncated"),
        ("phone.HEIC", lambda path, png: path.touch(), "convert this format"),
        ("link.png", lambda path, png: path.symlink_to("gone.png"), "broken link"),
        ("link", lambda path, png: path.symlink_to("gone"), "broken link"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(name, write, cause, pets):
    path = pets / "test/dog" / name
    write(path, (pets / "test/dog/1.png").read_bytes())
    with pytest.raises(DataError, match=f"{re.escape(str(path))}: .*{cause}"):
        load_dataset(pets)


@pytest.mark.parametrize(
    ("given", "size", "message"),
    [
        ("cifar-10", None, "neither an existing path nor one of digits, cifar10"),
        ("", None, "neither an existing path"),
        (__file__, None, "neither a folder nor a .npz"),
        ("chestmnist", None, "multi-label"),
        ("organmnist3d", None, "3-D"),
        ("digits", 30, "multiple of 4 from 8 to 256"),
    ],
)
def test_a_wrong_request_is_refused(given, size, message):
    with pytest.raises(DataError, match=message):
        load_dataset(given, img_size=size)
