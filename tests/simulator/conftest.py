import pytest

from tests.simulator.environment import laboratory


@pytest.fixture
def disk():
    """The path of the simulated disk, in an interpreter that is ready to simulate."""
    with laboratory() as root:
        yield root
