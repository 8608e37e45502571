import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from fenceproof.cli import main
from fenceproof.prove.search import Search

pytest_plugins = ["pytester"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `fenceproof` in an empty folder, and gives click's result. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FENCEPROOF_TRACEBACK", "1")

    def run(*arguments, **options):
        return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False, **options)

    return run


@pytest.fixture
def steps_of(monkeypatch):
    """Gives the number of rounds and forks of a proof."""
    taken, spend = [], Search._spend
    monkeypatch.setattr(Search, "_spend", lambda search: (taken.append(1), spend(search))[1])

    def count(prove):
        taken.clear()
        result = prove()
        assert (result.verdict, len(result.findings)) == ("proved", 0)
        return len(taken)

    return count
