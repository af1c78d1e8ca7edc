import os
from pathlib import Path

# torch's idle threads would spin on cores that kernels and other tests need, which can double the time of a run.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings

SLOW_BY_DESIGN = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=25, suppress_health_check=SLOW_BY_DESIGN
)
settings.load_profile("quick")

os.environ.setdefault("PORTAKERN_TILES", str(Path(__file__).with_name("no-tuned-tiles.json")))  # test the rule's

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("torch sees no GPU")
    return torch.device("cuda", 0)


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="how many random cases test_properties.py runs on each device")
    parser.addoption("--first-case", type=int, default=0, help="the number, and so the seed, of the first of them")
    parser.addoption("--cases-in-form", type=int, default=12, help="how many of them in a row share their options")
    parser.addoption("--calls", type=int, default=1000, help="how many calls test_long_runs.py makes")
