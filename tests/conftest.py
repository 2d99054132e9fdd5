import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.harness")

from tests.harness import Site  # noqa: E402
from tests.sandbox import Sandbox  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture
def site(tmp_path):
    """An instance that is not yet started."""
    site = Site(tmp_path)
    yield site
    site.close()


@pytest.fixture(scope="session")
def _standing_site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("standing"))
    yield site.up("--nodes", "2", "--cpus", "2", settings="kill_grace: 1s\n")
    site.close()


@pytest.fixture
def cluster(_standing_site, tmp_path):
    """A running instance of n0 and n1, two processors each. Tests share it, so they must not restart or change it."""
    _standing_site.work = tmp_path
    yield _standing_site
    _standing_site.cancel_everything()


@pytest.fixture
def sandbox():
    """Private mounts, private accounts, and a network with only loopback. `sandbox.site` is an instance inside it."""
    sandbox = Sandbox()
    yield sandbox
    sandbox.close()
