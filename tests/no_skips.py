"""A pytest plugin for the full suite, where a skipped test is one that nobody ran."""

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and (skipped := reporter.stats.get("skipped")):
        reporter.write_line(f"\nSkipping is not allowed: {', '.join(r.nodeid for r in skipped)}", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
