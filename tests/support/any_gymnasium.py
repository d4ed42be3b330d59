"""Marks the tests that need the vector environments and wrappers of Gymnasium 1.1."""

import gymnasium
import pytest

HAS_AUTORESET_MODES = hasattr(gymnasium.vector, "AutoresetMode")
new_gymnasium = pytest.mark.skipif(not HAS_AUTORESET_MODES, reason="needs Gymnasium 1.1")
