"""Timings and experiments. Those on real data read the folder named by BDFPJAX_DATA."""

import os
from pathlib import Path

FOLDER = Path(os.environ.get("BDFPJAX_DATA", "data"))
