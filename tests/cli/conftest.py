from pathlib import Path

import pytest

from tests.models import save_model

_CODE = """
from transformers import LlamaConfig

class OwnConfig(LlamaConfig):
    model_type = "own"
"""


@pytest.fixture(scope="session")
def custom_code(tmp_path_factory):
    """A Llama whose configuration only the checkpoint's own code can read."""
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    folder = save_model(tmp_path_factory.mktemp("custom"), "llama", auto_map=classes)
    Path(folder, "own.py").write_text(_CODE)
    config = Path(folder, "config.json")
    config.write_text(config.read_text().replace('"llama"', '"own"'))
    return folder
