"""Reading photos and tables, encoding labels, splitting and augmenting. Needs the `data` extra."""

from calibrax_fn._contract.extras import needs_extra

with needs_extra("data"):
    from calibrax_fn.data._augmentations import (
        affine_jitter,
        colour_jitter,
        compose,
        random_flip,
        random_resized_crop,
    )
    from calibrax_fn.data._checking import find_bad_photos
    from calibrax_fn.data._decoding import load_photo, open_photo
    from calibrax_fn.data._folders import photo_folder
    from calibrax_fn.data._labels import LabelEncoding, decode_labels, encode_labels
    from calibrax_fn.data._metadata import photo_table
    from calibrax_fn.data._photos import Photos, photo_stream, select
    from calibrax_fn.data._pixels import normalize_images
    from calibrax_fn.data._splits import (
        Split,
        split_by_class,
        split_by_group,
        split_capped,
        split_open_set,
    )
    from calibrax_fn.data._tables import read_table

__all__ = [
    "LabelEncoding",
    "Photos",
    "Split",
    "affine_jitter",
    "colour_jitter",
    "compose",
    "decode_labels",
    "encode_labels",
    "find_bad_photos",
    "load_photo",
    "normalize_images",
    "open_photo",
    "photo_folder",
    "photo_stream",
    "photo_table",
    "random_flip",
    "random_resized_crop",
    "read_table",
    "select",
    "split_by_class",
    "split_by_group",
    "split_capped",
    "split_open_set",
]
