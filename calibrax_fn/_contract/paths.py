"""Paths that users give for files to write and read."""

import os
import re
from pathlib import Path

# `Path` turns `s3://b` into `s3:/b`, so one slash is enough. A single letter is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:(:[a-z0-9+.:-]+:)?[/\\]", re.IGNORECASE)


def local_path(path: str | os.PathLike) -> Path:
    """`path` with `~` expanded. A URL is refused: it would name a local folder such as `s3:`."""
    text = os.fsdecode(path)
    if _URL.match(text.lstrip()):
        raise ValueError(
            f"{text!r} is a URL, but only paths on this machine's file systems work. Give a local "
            "path and copy the files yourself, or mount the storage as a folder."
        )
    # Unlike `Path.expanduser`, this leaves a name such as `~draft` alone if no such user exists.
    return Path(os.path.expanduser(text))
