"""Real embeddings, where the digits 8 and 9 are unknown to the gallery."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import calibrax_fn as cfn

PIXELS, _digits = load_digits(return_X_y=True)
EMB = PCA(8, random_state=0).fit_transform(PIXELS).astype("f4")
NAMES = np.array("zero one two three four five six seven eight nine".split())[_digits]
ENROLLED = np.flatnonzero(_digits[:300] < 8)
QUERIES = EMB[900:1500], NAMES[900:1500]


def gallery(**options):
    return cfn.build_gallery(EMB[ENROLLED], NAMES[ENROLLED], **options)
