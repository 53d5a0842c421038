import pytest

import kneron_mdl as km
from kneron_mdl.data.cells import as_number
from kneron_mdl.data.class_numbers import number_classes
from kneron_mdl.evaluation import open_dataset
from tests.evaluation.conftest import cache, classifier, folders

__all__ = ["cache", "classifier", "folders"]

EXPECTED = [("1.png", "café"), ("2 b.jpg", "big dog")]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "sub").mkdir()
    for name, _ in EXPECTED:
        (tmp_path / "sub" / name).touch()

    def labelled(text, saved_as="utf-8", **options):
        (tmp_path / "labels.csv").write_bytes(text.encode(saved_as))
        samples = list(open_dataset(tmp_path, **options).samples)
        assert all(sample.path.is_file() for sample in samples)
        return [(sample.path.name, sample.label) for sample in samples]

    return labelled


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        "sub/1.png,café\nsub/2 b.jpg,big dog",
        "file,label\r\nsub\\1.png,café\r\nsub\\2 b.jpg,big dog\r\n",
        'sep=;\nBild;Tier\n"sub/1.png";"café"\n;\nsub/2 b.jpg; big dog ;;\n',
        "Survey, 2024\t\t\n\nNo\tClass\tPicture\tNote\n"
        "1\tcafé\tsub/1.png\t\n2\tbig dog\tsub/2 b.jpg\ta, b",
        "id,breed\rsub/1,café\rsub/2 b,big dog",
        ',file,Label,note\n0,sub/1.png,café,"two\nlines"\n,file,Label,note\n1,sub/2 b.jpg,big dog,',
        '"file","label"\n"1","sub/1.png","café"\n"2","sub/2 b.jpg","big dog"',
        "mask,image,label\nsub/2 b.jpg,sub/1.png,café\nsub/1.png,sub/2 b.jpg,big dog",
        "filename, café, big dog\nsub/1.png, 1, 0\nsub/2 b.jpg, 0, 1",
        ",file,breed\n0,sub/1.png,café\n# checked, twice\n1,sub/2 b.jpg,big dog",
        'sub/1.png café\n"sub/2 b.jpg" "big dog"',
    ],
)
def test_tables_as_people_save_them(read, text):
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert read(text, encoding) == EXPECTED


def test_what_is_ambiguous_is_asked(read):
    text = "file,animal,place\nsub/1.png,café,here\nsub/2 b.jpg,big dog,there"
    with pytest.raises(km.FormatError, match="'animal' or 'place'"):
        read(text)
    with pytest.raises(km.FormatError, match="--encoding"):
        read(text, "cp1252", label_column="Animal")
    assert read(text, "cp1252", label_column="2", encoding="cp1252") == EXPECTED


def test_a_footer_is_left_out_with_a_warning(read):
    with pytest.warns(km.KneronWarning, match="line 3"):
        assert read("sub/1.png,café\nsub/2 b.jpg,big dog\nTotal,2") == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sub/1.png,cat\nsub/2 b.jpg,", "line 2: sub/2 b.jpg has no label"),
        ('sub/1.png,"cat\nsub/2 b.jpg,dog', "line break"),
    ],
)
def test_unsound_tables(read, text, message):
    with pytest.raises(km.FormatError, match=message):
        read(text)


def test_a_table_about_something_else(folders):
    (folders / "counts.csv").write_text("colour,count\nred,5")
    with pytest.warns(km.KneronWarning, match="is not used"):
        assert open_dataset(folders).description == "class folders"
    with pytest.raises(km.FormatError, match="no row with a picture"):
        list(open_dataset(folders, folders / "counts.csv").samples)


def test_a_picture_listed_twice(kneron, classifier, folders):
    table = folders / "labels.csv"
    table.write_text("red/0.png,0\nred/0.png,0\nblue/0.png,2.0\nblue/gone.png,2\n")
    assert (
        "2 pictures (labels in labels.csv); 1 unreadable"
        in kneron("eval", classifier, table).stdout
    )
    table.write_text("red/0.png,0\nred/0.png,1\n")
    assert "listed twice" in kneron("eval", classifier, folders, status=1).stderr


def test_a_link_back_up_is_not_followed(folders):
    (folders / "red/again").symlink_to(folders)
    assert len(list(open_dataset(folders).samples)) == 20


@pytest.mark.parametrize(
    ("found", "labels", "expected"),
    [
        (["b", "c", "a"], [], [1, 2, 0]),
        (["2", "00"], [], [2, 0]),
        (["2", "0"], ["x", "y", "z"], [2, 0]),
        (["2", "0"], ["2", "1", "0"], [0, 2]),
        (
            ["n01443537", "Great_White"],
            ["x", "n01443537 goldfish", "n01484850 great white, shark"],
            [1, 2],
        ),
        (["cafe\u0301"], ["tea", "caf\u00e9", "milk"], [1]),
    ],
)
def test_labels_become_class_numbers(found, labels, expected):
    assert number_classes(found, 3, labels) == dict(zip(found, expected, strict=True))


@pytest.mark.parametrize(
    ("found", "labels", "message"),
    [
        (["a", "b"], [], "2 labels .* 3 classes"),
        (["1", "2", "3"], [], "count from 0"),
        (["cow"], ["cat", "dog", "hen"], "'cow' does not match"),
        (["crane"], ["crane", "crane", "hen"], "exactly one"),
        (["Cat", "cat", "dog"], [], "2 labels"),
        (["test", "train", "val"], [], "parts of a data set"),
    ],
)
def test_labels_that_do_not_suit(found, labels, message):
    with pytest.raises(km.InputError, match=message):
        number_classes(found, 3, labels)


def test_numbers_that_sort_otherwise_as_text_get_a_warning(recwarn):
    names = [str(number) for number in range(11)]
    assert number_classes(names, 11, sorted(names))["10"] == 2
    assert number_classes([name.zfill(2) for name in names], 11, [])["10"] == 10
    assert not recwarn
    with pytest.warns(match=r"sorted as text \(0, 1, 10, 2, "):
        assert number_classes(names, 11, [])["10"] == 10


@pytest.mark.parametrize(("on_disk", "in_table"), [("\xe4", "a\u0308"), ("a\u0308", "\xe4")])
def test_a_file_is_found_however_its_accents_are_stored(read, tmp_path, on_disk, in_table):
    (tmp_path / f"{on_disk}.png").touch()
    with pytest.warns(km.KneronWarning, match="2 picture.* not in labels.csv.*: sub/1.png; sub/2"):
        assert [label for _, label in read(f"{in_table}.png,apple")] == ["apple"]


@pytest.fixture
def by_id(tmp_path):
    """Pictures 0 to 9, which a row number or a label could name just as well as an id."""
    for number in range(10):
        (tmp_path / f"{number}.png").touch()

    def labelled(text, **options):
        (tmp_path / "LABELS.CSV").write_text(text)
        with pytest.warns(km.KneronWarning, match="are not in LABELS.CSV"):
            samples = list(open_dataset(tmp_path, **options).samples)
        return [(sample.path.stem, as_number(sample.label)) for sample in samples]

    return labelled


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n1,3\n2,0\n0,9",
        ",id,label\n0,1,3\n1,2,0\n2,0,9",
        "Unnamed: 0,label,image_id\n0,3,1\n1,0,2\n2,9,0",
        "label,id\n3,1\n0,2\n9,0",
        "class,Bild\n3,1\n0,2\n9,0",
        "id,image,label\n7,1,3\n8,2,0\n9,0,9",
        "id,img_name,label\n0,1,3\n1,2,0\n2,0,9",
        "image,label,mask\n1,3,4.png\n2,0,5.png\n0,9,6.png",
        ",0,1\n0,1.png,3\n1,2.png,0\n2,0.png,9",
        '"id","label"\n"1",1,3\n"2",2,0\n"3",0,9',
        "id,label\n1.0,3.000000e+00\n2.0,0.0\n0.0,9.000000",
    ],
)
def test_a_header_says_which_numbers_name_pictures(by_id, text):
    assert by_id(text) == [("1", 3), ("2", 0), ("0", 9)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,frame,label\n0,1,3\n1,2,0\n2,0,3", "'id' or 'frame'"),
        (",file\n0,1.png\n1,2.png", "no column of labels"),
        ("file,true_label,class\n1.png,3,4", "'true_label' or 'class'"),
    ],
)
def test_a_column_that_may_be_something_else_is_asked_about(by_id, tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(km.FormatError, match=message):
        list(open_dataset(tmp_path).samples)


def test_a_broken_first_row_is_no_title(read):
    with pytest.warns(km.KneronWarning) as caught:
        read("file,label\nsub/1.png;cat\nsub/2 b.jpg,dog")
    assert "name no picture and are left out: line 2" in str(caught[0].message)


def test_names_may_start_from_the_table_s_own_folder(read, tmp_path):
    (tmp_path / "list.csv").write_text("sub/1.png,cat\nsub/2 b.jpg,dog")
    samples = open_dataset(tmp_path / "sub", tmp_path / "list.csv").samples
    assert [sample.path.is_file() for sample in samples] == [True, True]


def test_a_list_of_another_kind_is_named(folders):
    (folders / "classes.txt").write_text("red\nblue")
    (folders / "metadata.jsonl").write_text('{"file_name": "red/0.png", "label": 2}')
    with pytest.warns(km.KneronWarning, match=r"metadata\.jsonl is not used"):
        open_dataset(folders)


def test_without_a_header_only_one_column_may_name_pictures(by_id, tmp_path):
    assert by_id("3,1\n0,2\n3,0") == [("1", 3), ("2", 0), ("0", 3)]
    assert by_id("3,1\n0,2", picture_column="2") == [("1", 3), ("2", 0)]
    with pytest.raises(km.FormatError, match="column 1 or 2; choose with --picture-column"):
        list(open_dataset(tmp_path).samples)


def test_a_missing_first_picture_is_not_taken_for_the_header(by_id):
    assert by_id("77,13\n2,10") == [("77", 13), ("2", 10)]
    assert by_id("id,label\n77,13\n2,10") == [("77", 13), ("2", 10)]


def test_an_unquoted_comma_in_a_label_is_named(read):
    with pytest.warns(km.KneronWarning, match="go on after their label.*line 3"):
        read("file,label\nsub/1.png,cat\nsub/2 b.jpg,big,dog")


def test_a_stray_label_is_named_with_its_line(kneron, classifier, folders):
    (folders / "labels.csv").write_text("red/0.png,0\nred/1.png,n/a\nred/2.png,0")
    assert "'n/a' (labels.csv, line 2)" in kneron("eval", classifier, folders, status=1).stderr
