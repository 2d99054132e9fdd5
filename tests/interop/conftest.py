import pytest

from tests.maui import Maui


@pytest.fixture
def maui(sandbox):
    maui = Maui(sandbox.site)
    yield maui
    maui.kill()
