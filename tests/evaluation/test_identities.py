"""Every function that takes labels reads them the same way."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import calibrax_fn as cfn
from calibrax_fn import data, plots
from tests.grid import normal

KEY = jax.random.key(0)
EMB, ITEMS, NAMES = normal(0, 6, 4), normal(1, 6, 4), ["d3", "d4", "d5"] * 2
GALLERY = cfn.build_gallery(ITEMS, NAMES)
CALLS = {
    "build_gallery": lambda labels: cfn.build_gallery(EMB, labels),
    "enrol": lambda labels: cfn.enrol(GALLERY, EMB, labels),
    "open_set_metrics": lambda labels: cfn.open_set_metrics(GALLERY, EMB, labels),
    "confused_pairs": lambda labels: cfn.confused_pairs(cfn.predict(GALLERY, ITEMS), labels),
    "queries": lambda labels: cfn.retrieval_metrics(EMB, labels, ITEMS, NAMES),
    "items": lambda labels: cfn.global_metrics(ITEMS, NAMES, EMB, labels),
    "alone": lambda labels: cfn.per_query_metrics(EMB, labels),
    "per_class_metrics": lambda labels: cfn.per_class_metrics({"map": np.ones(6)}, labels),
    "validation_callback": lambda labels: cfn.validation_callback(EMB, labels),
    "encode_labels": data.encode_labels,
    "split_by_class": lambda labels: data.split_by_class(labels, key=KEY),
    "split_by_group": lambda labels: data.split_by_group(range(6), key=KEY, labels=labels),
    "split_capped": lambda labels: data.split_capped(labels, 1, key=KEY),
    "embedding": lambda labels: plt.close(plots.embedding(EMB, labels).figure),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_look_alikes_warn(call):
    with pytest.warns(UserWarning, match="(?i)'d3 ?' and 'd3 ?' look alike"):
        call(["D3 ", *NAMES[1:]])


@pytest.mark.parametrize("name", ["enrol", "open_set_metrics", "confused_pairs", "queries"])
def test_also_against_the_gallery_alone(name):
    with pytest.warns(UserWarning, match="'d3' and 'D3' look alike"):
        CALLS[name](["D3", "d4", "d5"] * 2)


def test_classes_that_the_gallery_tells_apart_warn_only_when_enrolled():
    with pytest.warns(UserWarning, match="look alike"):
        gallery = cfn.build_gallery(ITEMS, list("aAb") * 2)
    assert cfn.open_set_metrics(gallery, EMB, list("aAc") * 2)["known"] == 4


def test_look_alike_groups_warn():
    groups = ["Cam 1", "cam 1", "b", "c", "d", "e"]
    with pytest.warns(UserWarning, match="groups 'Cam 1' and 'cam 1'"):
        cfn.retrieval_metrics(EMB, NAMES, query_groups=groups)
    with pytest.warns(UserWarning, match="groups 'Cam 1' and 'cam 1'"):
        data.split_by_group(groups, key=KEY)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_missing_labels_are_refused_by_row(call):
    for labels in (*([*NAMES[:5], x] for x in (None, np.nan, "", " ")), np.r_[0:5, np.nan]):
        with pytest.raises(ValueError, match="missing in row 5"):
            call(labels)
