"""`python -m bdfpjax`."""

import sys

from bdfpjax.cli import main

sys.exit(main())
