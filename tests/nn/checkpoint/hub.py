from pathlib import Path

import pytest


def download(model, *names):
    """The folder with these files of a model on the Hugging Face hub. Skips the test without them."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        paths = [hub.hf_hub_download(model, name) for name in names]
    except Exception as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")
    return Path(paths[0]).parent
