import huggingface_hub
import pytest

from tests.backbones import tiny


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name)) for name, write in tiny.WRITERS.items()}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, request):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
