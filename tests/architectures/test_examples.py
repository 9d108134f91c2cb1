import doctest

import pytest

from nnunet_ext.architectures import caunetpp, dense_bifpn, msfanet, tgunet


@pytest.mark.parametrize("module", [tgunet, msfanet, caunetpp, dense_bifpn])
def test_docstring_example_runs(module):
    assert doctest.testmod(module) == (0, 3)
