import asyncio
from contextlib import asynccontextmanager

import pytest
from textual._compositor import Compositor

from decisiontool import Workspace
from decisiontool.dashboard.app import Dashboard


class Driver:
    """Presses keys in a running dashboard, and reads its screen."""

    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def settle(self):
        """Return the screen once no worker or debounce timer runs and the text stops changing."""
        before = None
        while True:
            await asyncio.sleep(0.02)
            if self._is_busy():
                before = None
                continue
            await self.pilot.pause(0)
            if (now := self.text) == before and not self._is_busy():
                return now
            before = now

    def _is_busy(self):
        timers = [timer for view in self.app.views.values() for timer in view._timers]
        running = any(timer._task and not timer._task.done() for timer in timers)
        return running or not all(worker.is_finished for worker in self.app.workers)

    async def press(self, *keys):
        await self.pilot.press(*keys)
        return await self.settle()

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
def open_dashboard(workspace, monkeypatch):
    # Painting frames for a terminal that isn't there is most of the work. `Driver.text` still
    # renders every frame that a test reads.
    monkeypatch.setattr(Compositor, "render_update", lambda *_, **__: None)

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
