import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import calibrax_fn as cfn
from calibrax_fn import data


@given(st.lists(st.lists(st.sampled_from(["?", "007", "7", "NA", "a"])), min_size=1, max_size=3))
def test_codes_match_where_known_names_do_and_lead_back(splits):
    codes, encoding = data.encode_labels(*splits, unknown="?")
    assert [data.decode_labels(encoding, split).tolist() for split in codes] == splits
    names, joined = np.array([name for split in splits for name in split], object), np.hstack(codes)
    same = (names[:, None] == names) & (names != "?") | np.eye(len(names), dtype=bool)
    np.testing.assert_array_equal(joined[:, None] == joined, same)
    assert set(joined) == set(range(encoding.num_classes))


def test_the_first_split_is_numbered_without_gaps():
    (train, test), encoding = data.encode_labels(np.array([2**40, 5]), [0, -1, 5], unknown=-1)
    assert (train.tolist(), test.tolist()) == ([1, 0], [2, 3, 0])
    assert encoding.class_names == (5, 2**40, 0)


def test_a_likely_typo_is_pointed_out():
    with pytest.warns(UserWarning, match="'Big Tom' and 'big  tom'"):
        assert data.encode_labels(["Big Tom"], ["big  tom"])[1].num_classes == 2


def test_bad_input():
    with pytest.raises(TypeError, match="all strings or all integers"):
        data.encode_labels(["-1", "3"], unknown=-1)
    with pytest.raises(ValueError, match="Label -1 is none of the 2"):
        data.decode_labels(data.encode_labels(["a", "b"])[1], np.array([0, -1]))


def test_unknown_marks_strangers_by_default():
    (train, test), encoding = data.encode_labels(["b", "unknown", "a"], ["Unknown ", "b"])
    assert (train.tolist(), test.tolist(), encoding.class_names) == ([1, 2, 0], [3, 1], ("a", "b"))
    assert data.decode_labels(encoding, test).tolist() == ["unknown", "b"]


def test_a_decoded_marker_is_still_a_strangers():
    (codes,), encoding = data.encode_labels(["?", "a", "?"], unknown="?")
    names = data.decode_labels(encoding, codes)
    assert data.encode_labels(names)[0][0].tolist() == [1, 0, 2]
    assert cfn.build_gallery(np.eye(3), names).class_names == ("a", "unknown")
    with pytest.warns(UserWarning, match="'oos' and 'OOS'"):
        data.encode_labels(["a", "OOS"], unknown="oos")


def test_an_integer_marker_still_marks_strangers_once_decoded():
    (codes,), encoding = data.encode_labels([4, -1, 4, -1], unknown=-1)
    labels = data.decode_labels(encoding, codes)
    assert labels.tolist() == [4, -1, 4, -1]
    assert cfn.retrieval_metrics(np.eye(4), labels)["skipped"] == 2
