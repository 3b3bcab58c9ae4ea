import gc

import pytest
from support.trained import served_checkpoint, trained_checkpoint

__all__ = ["served_checkpoint", "trained_checkpoint"]


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each trainer runs the garbage collector; spare it the million objects of torch's imports."""
    gc.freeze()
    yield
    gc.unfreeze()
