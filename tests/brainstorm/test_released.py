"""A network whose handler the first release described."""

import json

import brainstorm as bs
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from opdeck.compat.brainstorm import Handler

from ..released.conftest import FILES

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:brainstorm")

STORED = FILES / "network.json"


def test_the_network_gets_its_handler_back_and_computes():
    stored = json.loads(STORED.read_text())
    network = bs.create_from_description(stored)
    assert type(network.handler) is Handler
    assert (network.handler.device, network.handler.dtype) == ("cpu", np.float64)
    assert bs.get_description(network)["handler"] == stored["handler"]

    # The stored weights are [[1, 2, 3], [-1, 0, -1]], and the bias is [0.5, 1].
    network.provide_external_data({"default": np.array([[[1.0, 2.0, 3.0]]])})
    network.forward_pass()
    assert_array_equal(network.get("dense.outputs.default"), [[[14.5, 0]]])
