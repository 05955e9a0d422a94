"""What opdeck's own build adds to `opdeck.setup_helpers`, and the building of its wheels."""

import sys
from pathlib import Path
from types import ModuleType

# Importing the package would need the kernels that are yet to be built. This stands in for it, so
# that `registry.setup_helpers` can be imported alone.
_package = sys.modules["registry"] = ModuleType("registry")
_package.__path__ = [str(Path(__file__).parents[1] / "registry")]
