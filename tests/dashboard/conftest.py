import asyncio
from contextlib import asynccontextmanager

import pytest

from decisiontool import Workspace
from decisiontool.dashboard.app import Dashboard


class Driver:
    """Presses keys in a running dashboard, and reads its screen."""

    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def settle(self):
        """Wait until no worker or debounce timer is running, and the screen stops changing."""
        before = None
        while True:
            await asyncio.sleep(0.02)
            if self._is_busy():
                before = None
                continue
            await self.pilot.pause(0)
            if (now := self.text) == before and not self._is_busy():
                return
            before = now

    def _is_busy(self):
        timers = [timer for view in self.app.views.values() for timer in view._timers]
        running = any(timer._task and not timer._task.done() for timer in timers)
        return running or not all(worker.is_finished for worker in self.app.workers)

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.settle()
        return self.text

    async def until(self, words):
        async with asyncio.timeout(30):
            while words not in self.text:
                await asyncio.sleep(0.05)

    @property
    def text(self):
        """The text on the screen."""
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    def line(self, words):
        return next(line for line in self.text.splitlines() if words in line)


@pytest.fixture
def open_dashboard(workspace):
    @asynccontextmanager
    async def open_it(size=(80, 24), **options):
        app = Dashboard(Workspace(workspace.path), **options)
        async with asyncio.timeout(120), app.run_test(size=size, notifications=True) as pilot:
            driver = Driver(pilot)
            await driver.until("policy" if workspace.path.exists() else "decisiontool demo")
            await driver.settle()
            yield driver

    return open_it


@pytest.fixture
def anyio_backend():
    return "asyncio"
