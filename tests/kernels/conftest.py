import pytest

from abreast._kernels import choice


@pytest.fixture
def forgetful(monkeypatch):
    """No choice is remembered from other tests, or for them."""
    monkeypatch.setattr(choice, "_records", {})


@pytest.fixture
def unchecked(monkeypatch):
    """Forced methods run without their trial, which would turn a wrong answer into an error and take time."""
    monkeypatch.setattr(choice, "choose", lambda problem, request: request)
