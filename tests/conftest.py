from contextlib import closing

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
    with closing(Site(tmp_path)) as site:
        yield site


@pytest.fixture(scope="module")
def module_site(tmp_path_factory):
    """An instance that is not yet started, for a fixture that a module's tests share."""
    with closing(Site(tmp_path_factory.mktemp("module"))) as site:
        yield site


@pytest.fixture(scope="module")
def _standing(module_site, request):
    return module_site.up(settings=request.module.SETTINGS)


@pytest.fixture
def standing(_standing, tmp_path):
    """An instance that runs for the whole module, started with the module's SETTINGS."""
    with _standing.lent(tmp_path) as site:
        yield site


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    with closing(Site(tmp_path_factory.mktemp("cluster"))) as site:
        yield site.up("--nodes", "2", "--cpus", "2", settings="kill_grace: 1s\n")


@pytest.fixture
def cluster(_cluster, tmp_path):
    """A running instance of n0 and n1, two processors each. Tests share it, so they must not restart or change it."""
    with _cluster.lent(tmp_path) as site:
        yield site


@pytest.fixture
def sandbox():
    """Private mounts, private accounts, and a network with only loopback. `sandbox.site` is an instance inside it."""
    with closing(Sandbox()) as sandbox:
        yield sandbox
