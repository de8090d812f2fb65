"""Which folders are the classes."""

import itertools

import pytest

from calibrax_fn import data


def write(root, *trees):
    """Each tree is like `a,b/c,d`: the folders `a/c`, `a/d`, `b/c` and `b/d`, with a photo each."""
    for tree in trees:
        for folders in itertools.product(*(level.split(",") for level in tree.split("/"))):
            root.joinpath(*folders).mkdir(parents=True, exist_ok=True)
            root.joinpath(*folders, "1.jpg").touch()
    return root


def names(column):
    return None if column is None else ",".join(sorted(set(column)))


@pytest.mark.parametrize(
    ("trees", "classes", "splits"),
    [
        (["Test/ant", "train/bee"], "ant,bee", "Test,train"),
        (["Testing,Training/ant,bee"], "ant,bee", "Testing,Training"),
        (["TestSet,seg_train/ant,bee/day1"], "ant,bee", "TestSet,seg_train"),
        (["extra,test,train/left,right"], "left,right", "extra,test,train"),
        (["train/ant,bee"], "ant,bee", "train"),
        (["bus", "train/old"], "bus,train", None),
        (["bus,gallery,train"], "bus,gallery,train", None),
        (["art_gallery,toy_train/day1,day2"], "art_gallery,toy_train", None),
        (["ant,bee/day1,day2"], "ant,bee", None),
        (["z1,z2,z3/left,right"], "z1,z2,z3", None),
        (["ant,bee/2024-05-01,2024-05-02", "fly"], "ant,bee,fly", None),
        (["ant,bee,fly,moth/indoors,outdoors"], "ant,bee,fly,moth", None),
        (["ant/a1,a2", "bee/b1,b2"], "ant,bee", None),
        (["ant,bee/test,train"], "ant,bee", None),
        (["ant,bee/images"], "ant,bee", None),
        (["ant/visit 1,visit 2"], "ant", None),
        (["README,ant,license"], "README,ant,license", None),
    ],
)
def test_a_clear_layout_needs_no_option(tmp_path, trees, classes, splits):
    (write(tmp_path, *trees) / "LICENCE").touch()
    photos = data.photo_folder(tmp_path)
    assert (names(photos.labels), names(photos.splits)) == (classes, splits)


def test_a_class_of_two_levels(tmp_path):
    photos = data.photo_folder(write(tmp_path, "Greek,Latin/01,02"), depth=2)
    assert names(photos.labels) == "Greek/01,Greek/02,Latin/01,Latin/02"


@pytest.mark.parametrize(
    ("trees", "split_depth"),
    [
        (["images/ant,bee"], 1),
        (["images/ant,bee/day1,day2"], 1),
        (["Entrenamiento,Prueba,Validación/ant,bee"], 1),
        (["fold1,fold2,fold3,fold4,fold5/ant,bee"], 1),
        (["seen/ant,bee,c,d,e,f,g,h,i,j", "unseen/k,l"], 1),
        (["data/test,train/ant,bee"], 2),
        (["test,train/images/ant,bee"], 2),
    ],
)
def test_a_doubt_is_refused_with_a_remedy_that_works(tmp_path, trees, split_depth):
    with pytest.raises(
        ValueError, match=f"ambiguous.*`split_depth={split_depth}` if they are 'ant'"
    ):
        data.photo_folder(write(tmp_path, *trees))
    assert names(data.photo_folder(tmp_path, split_depth=split_depth).labels).startswith("ant,bee")
    photos = data.photo_folder(tmp_path, split_depth=0)
    assert set(photos.labels) == {folder.name for folder in tmp_path.iterdir()}


def test_a_flat_folder_beside_nested_ones_is_no_class(tmp_path):
    with pytest.warns(UserWarning, match=r"no class's folder: test.1\.jpg"):
        photos = data.photo_folder(write(tmp_path / "named", "train/ant,bee", "test"))
    assert (names(photos.labels), names(photos.splits)) == ("ant,bee", "train")
    with pytest.raises(ValueError, match="some of its top folders hold photos"):
        data.photo_folder(write(tmp_path / "unnamed", "sorted/ant,bee", "unsorted"))


def test_splits_without_classes_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"<split>/<class>/<photo>.*split_depth=0.*photo_table"):
        data.photo_folder(write(tmp_path, "train,test"))
