import os
import sys
import tempfile
from pathlib import Path

# The writers are also scripts, so they import their neighbours by plain name.
sys.path.insert(0, str(Path(__file__).parent))

import offline  # noqa: F401

# LeRobot copies every table it reads into Hugging Face's cache. Keep those copies out of the user's.
_hugging_face_home = tempfile.TemporaryDirectory()
os.environ["HF_HOME"] = _hugging_face_home.name


def pytest_unconfigure():
    _hugging_face_home.cleanup()
