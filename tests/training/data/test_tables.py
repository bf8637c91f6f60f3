"""Labels from CSV files."""

import pytest

from actfuse_training.data import DataError, ReadOptions, load_dataset, table

# Each image's grey level is its number.
ROWS = [(f"{i:03}", "café" if i % 2 else "tea") for i in range(1, 7)]
EXPECTED = sorted((label, int(name)) for name, label in ROWS)


def text(header="id,label\n", row="{0},{1}\n", rows=ROWS):
    fields = [
        (name, label, int(name), int(label == "tea"), int(label != "tea")) for name, label in rows
    ]
    return header + "".join(row.format(*values) for values in fields)


@pytest.fixture
def root(make_tree):
    return make_tree({f"images/part_{i % 3}/{i:03}.png": i for i in range(1, 7)})


@pytest.fixture
def load(root):
    def with_table(content, name="labels.csv", **options):
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_dataset(root, options=ReadOptions(**options))

    return with_table


@pytest.fixture
def labelled(contents):
    return lambda data: sorted(contents(data, data.train.labelled()) + contents(data, data.test))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + text("id;label\r\n", "{0};{1}\r\n"),
        "sep=;\nMy labels;;\n;;\n" + text("id;label;\n", "{2};{1};\n") + ";;\n",
        "Exported,today\n" + text("Image ID,Class,age\n", '"{0}.PNG", "{1} ","1,5"\n'),
        text("id\tlabel\n", "{2}.0\t{1}\n", ROWS[::-1]),
        text("", "{0}.png,{1}\n"),
        text(",file,breed,Notes\n", "{3},{0},{1},ok\n"),
        text("label,id\n", "{1},{0}\n") + text("label,id\n", "{1},{0}\n", ROWS[:2]),
        text("image,tea,café\n", "{0},{3}.0,{4}.0\n"),
        text().replace("é", "e\N{COMBINING ACUTE ACCENT}"),
        "path;label\n" + "".join(f"C:\\x\\part_{int(n) % 3}\\{n}.png;{c}\n" for n, c in ROWS),
    ],
)
def test_a_table_as_it_is_saved_gives_what_a_clean_one_does(content, load, labelled):
    clean = load(text())
    assert labelled(clean) == EXPECTED and len(clean.test) == 2
    assert load(content).fingerprint == clean.fingerprint


def test_row_numbers_are_not_taken_for_ids(load, labelled):
    rows = "".join(f"{i + 1},{name},{label}\n" for i, (name, label) in enumerate(ROWS[::-1]))
    assert labelled(load(f",key,label\n{rows}")) == labelled(load(f"id,image,label\n{rows}"))
    assert labelled(load(f",key,label\n{rows}")) == EXPECTED
    with pytest.raises(DataError, match="'row' and 'key' both name images"):
        load(f"row,key,label\n{rows}")


def test_numbers_are_one_class_however_they_are_written(load):
    assert load("id,label\n1,0\n2,1.0\n3,0.0\n4,1E+00\n5,1\n6,1\n").classes == ("0", "1")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text() + "007,tea\n", "line 8: '007' matches no image"),
        ("000,tea\n" + text(""), "line 1: '000' matches no image"),
        (text() + "001.jpg,tea\n", "'001.jpg' matches no image"),
        (text() + "part_0/001,tea\n", "'part_0/001' matches no image"),
        (text() + "001,tea\n", "'001' is 'tea' in train, but 'café' in train by line 2"),
        (text("id,kind,ward\n", "{0},{1},{3}\n"), "--label-column, one of 'kind', 'ward'"),
        (text("id,target,dx\n", "{0},{1},{3}\n"), "no clear column of labels"),
        (text().replace("tea", "Tea", 1), "line 5: the label 'tea' is 'Tea' in line 3"),
        (text().replace("tea", "NA", 1), "could be a class or a gap"),
        (text().replace("tea", "tea|café", 1), "combines others"),
        (text().replace("tea", "0.37"), "looks like a measurement"),
        (text().replace("006,tea", '006,"tea\n007,tea'), "is a quote left open"),
        (text().replace("tea", "café"), "fewer than two classes"),
        (text("id,label,split\n", "{0},{1},{3}\n"), "'split' is '0', but must be train"),
        (text().replace("tea", "#DIV/0!", 1), "could be a class or a gap"),
        ("id,label\n1,0\n2,1\n3,1\n4,about 1\n", "the only one that is no number"),
        (text("id,label,age\n", "{0},,{3}\n"), "the column 'label' is empty"),
        (text().encode("utf-16"), r"labels\.csv does not seem to label these images"),
        (text().encode("cp1252"), "save it as CSV UTF-8"),
    ],
)
def test_a_problem_is_named(content, message, load):
    with pytest.raises(DataError, match=message):
        load(content)


def test_a_table_over_the_limit_is_refused(load, monkeypatch):
    monkeypatch.setattr(table, "MAX_BYTES", 10)
    with pytest.raises(DataError, match="over the limit"):
        load(text())


def test_the_options_settle_the_file_and_the_column(root, load, labelled):
    for name, header in (("sample_submission", "id,label"), ("out", "path,label,probability")):
        (root / f"{name}.csv").write_text(text(f"{header}\n", "{0},x\n"))
    (root / "classes.csv").write_text("id,name\n1,tea\n2,milk\n")
    assert labelled(load(text())) == EXPECTED
    other = text("id,kind,ward\n", "{0},{1},{3}\n")
    with pytest.raises(DataError, match=r"labels\.csv and .*other\.csv.*name one with --labels"):
        load(other, "other.csv")
    data = load(other, "other.csv", labels=str(root / "other.csv"), label_column="Ward")
    assert labelled(data) == [(str(int(label == "tea")), i) for label, i in EXPECTED]


def test_a_column_gives_the_splits(load, contents):
    splits = ["train", "Train", "valid", "valid", "test", "test"]
    rows = "".join(f"{n},{s},{label}\n" for (n, label), s in zip(ROWS, splits, strict=True))
    data = load(f"id,usage,kind\n{rows}")
    found = [contents(data, split) for split in (data.train, data.val, data.test)]
    assert found == [[("café", i), ("tea", i + 1)] for i in (1, 3, 5)]


@pytest.mark.parametrize(
    ("test_table", "tested"),
    [(text(), 6), (text("id,age\n", "{0},{3}\n"), 2), (text(row="{0},tea\n"), 2)],
)
def test_kaggle_s_layout_with_the_same_ids_in_both_folders(test_table, tested, make_tree, contents):
    folders = {"train": 0, "test": 100}
    root = make_tree({f"{f}/{i}.png": i + base for f, base in folders.items() for i in range(1, 7)})
    (root / "train.csv").write_text(text(), "utf-8")
    (root / "test.csv").write_text(test_table, "utf-8")
    data = load_dataset(root)
    assert set(contents(data, data.train)) <= set(EXPECTED) and len(data.test) == tested
    assert (data.test.images > 100).all() == (tested == 6)
    named = load_dataset(root, options=ReadOptions(labels=str(root / "train.csv")))
    assert named.fingerprint == data.fingerprint


def test_an_id_of_two_images_is_named(make_tree, load):
    make_tree({"images/masks/003.png": 0})
    with pytest.raises(DataError, match=r"'003' could be .*masks/003\.png or .*part_0/003\.png"):
        load(text())


def test_a_table_beside_folders_that_could_be_classes(make_tree, labelled):
    root = make_tree({f"{'north' if i < 4 else 'south'}/{i:03}.png": i for i in range(1, 7)})
    by_folder = load_dataset(root).fingerprint
    (root / "a.csv").write_text(text(rows=[(n, "ns"[int(n) > 3]) for n, _ in ROWS]))
    assert load_dataset(root).fingerprint == by_folder
    (root / "a.csv").write_text(text(), "utf-8")
    with pytest.raises(DataError, match="group the images differently"):
        load_dataset(root)
    for options in (ReadOptions(class_level=1), ReadOptions(data_version=1)):
        assert load_dataset(root, options=options).fingerprint == by_folder
    assert labelled(load_dataset(root, options=ReadOptions(labels=str(root / "a.csv")))) == EXPECTED


def test_dino_also_gets_the_images_without_a_label_but_no_test_image(make_tree, load, labelled):
    make_tree({"images/007.png": 7, "images/008.png": 8})
    tuning, dino = (load(text() + "007,\n", takes_unlabelled=flag) for flag in (False, True))
    assert labelled(tuning) == labelled(dino) == EXPECTED
    assert dino.test.images.equal(tuning.test.images)
    assert dino.train.images[len(tuning.train) :, 0, 0, 0].tolist() == [7, 8]
    assert "4 train, 2 test and 2 unlabelled images" in dino.summary()
