import pytest

pytest.register_assert_rewrite("programs")


def pytest_sessionfinish(session, exitstatus):
    """Tells CTest of a skip, which pytest alone would report as a pass."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus == pytest.ExitCode.OK and reporter.stats.get("skipped"):
        session.exitstatus = 77
