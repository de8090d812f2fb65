"""Locking a checkpoint folder, testing that it can be written to, and flushing it to disk."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from calibrax_fn._training.sharding import hosts

_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM
_READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS


class CheckpointError(ValueError):
    """A checkpoint is damaged, is not one, or does not fit the state or the run it is meant for."""


@contextlib.contextmanager
def locked(lock: Path, guarded: Path) -> Iterator[None]:
    """Hold the file `lock` in process 0. The system frees it if that process dies."""
    import filelock  # Slow to import, and many programs never save.

    with contextlib.ExitStack() as held:
        with hosts.failing_together():
            try:
                if hosts.is_leader():
                    held.enter_context(filelock.FileLock(lock, timeout=0))
                    # Windows cannot remove an open file, and there the library does it afterwards.
                    if os.name == "posix":
                        held.callback(lock.unlink, missing_ok=True)
            except filelock.Timeout:
                raise CheckpointError(
                    f"{guarded} is locked: another run is using it. Wait for that one to end, or "
                    "give this one a folder of its own."
                ) from None
            except OSError as error:
                # Reading needs no lock, and `check_writable` refuses to write.
                if error.errno not in _READ_ONLY:
                    raise
        yield


def check_writable(folder: Path, room: int = 0) -> None:
    """Make the folder, and refuse it unless all processes share it and can write to it."""
    trial = folder / f".trial-{hosts.broadcast_bytes(uuid.uuid4().bytes).hex()}"
    try:
        with hosts.failing_together(), _explaining_os_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(folder).free) < room and free:
                raise OSError(
                    errno.ENOSPC, f"A checkpoint takes {room:,} bytes, and {free:,} are free"
                )
            if hosts.is_leader():
                trial.mkdir()
        if not hosts.holds_on_all_hosts(trial.name in os.listdir(folder)):
            raise CheckpointError(
                f"{folder} is not the same folder in every process. Give `checkpoint_dir` a path "
                "on a file system that all hosts share."
            )
        with hosts.failing_together(), _explaining_os_errors(folder):
            file = trial / uuid.uuid4().hex
            file.write_text("A trial write.\n")
            sync(file, trial)
            file.rename(file.with_suffix(".renamed"))
    finally:
        if hosts.is_leader():
            shutil.rmtree(trial, ignore_errors=True)


@contextlib.contextmanager
def _explaining_os_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Checkpoints cannot be written to {folder}: {error.strerror or error}."
        raise OSError(error.errno, f"{message} Choose another folder.") from error


def sync(*paths: Path) -> None:
    """Wait until files and folders are on the disk, so that a power cut cannot reorder a save.

    Some network and FUSE file systems have no such call.
    """
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise
