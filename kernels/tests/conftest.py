"""The kernels run in Triton's interpreter, or with --gpu on the GPU."""

import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the kernels on the GPU, and the tests that need one")


def pytest_configure(config):
    # Triton reads this when it is first imported.
    os.environ["TRITON_INTERPRET"] = "0" if config.getoption("gpu") else "1"
    import torch

    if config.getoption("gpu") and not torch.cuda.is_available():
        raise pytest.UsageError(f"--gpu needs an NVIDIA GPU, and torch {torch.__version__} finds none.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("gpu"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture
def device(request):
    return "cuda" if request.config.getoption("gpu") else "cpu"
