"""Makes `python -m opdeck` the `opdeck` command."""

import sys

from .cli import main

sys.exit(main())
