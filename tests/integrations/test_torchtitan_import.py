import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest


@pytest.mark.parametrize(
    ("installed", "cause"),
    [(None, "None in sys.modules"), (SimpleNamespace(__version__="0.3.1"), "0.3.1 is installed")],
)
def test_a_missing_or_older_torchtitan_is_named(installed, cause):
    with mock.patch.dict(sys.modules, torchtitan=installed), pytest.raises(ImportError, match=f"needs.*0.4.*{cause}"):
        sys.modules.pop("spanwise.integrations.torchtitan", None)
        importlib.import_module("spanwise.integrations.torchtitan")
