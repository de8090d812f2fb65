"""A sound save logs no warning."""

import logging

import numpy as np

from calibrax_fn._training.checkpoint import storage


def test_a_save_under_brackets_logs_no_warning(tmp_path, caplog):
    storage.write(tmp_path / "mlp-[64, 32]", {"weight": np.arange(3.0)}, {})
    assert [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING] == []
