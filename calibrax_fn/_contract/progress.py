"""Showing how far a long job has come."""

from tqdm.auto import tqdm


def progress_bar(total: int, unit: str, shown: bool) -> tqdm:
    """A bar that appears only once the work has taken a few seconds."""
    return tqdm(total=total, unit=unit, unit_scale=True, delay=3, leave=None, disable=not shown)
