import pytest


@pytest.fixture(autouse=True, scope="session")
def pyarrow():
    """On the main thread it would keep a pipe for signals, which looks like a leak."""
    pytest.importorskip("pyarrow").enable_signal_handlers(False)
