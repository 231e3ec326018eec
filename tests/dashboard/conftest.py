import asyncio
from contextlib import asynccontextmanager

import pytest

from decisiontool import Workspace
from decisiontool.dashboard.app import Dashboard


class Driver:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    async def settle(self):
        """Until nothing is being read, and the screen has stopped changing."""
        before = None
        while True:
            await self.pilot.pause(0.1)
            await self.pilot.pause(0.1)
            now = self.text
            if now == before and all(worker.is_finished for worker in self.app.workers):
                return
            before = now

    async def press(self, *keys):
        await self.pilot.press(*keys)
        await self.settle()
        return self.text

    async def until(self, words):
        async with asyncio.timeout(30):
            while words not in self.text:
                await self.pilot.pause(0.1)

    @property
    def text(self):
        """What the screen shows."""
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    def line(self, words):
        return next(line for line in self.text.splitlines() if words in line)


@pytest.fixture
def open_dashboard(workspace):
    @asynccontextmanager
    async def open_it(size=(80, 24), settled=True, **given):
        app = Dashboard(Workspace(workspace.path), **given)
        async with asyncio.timeout(120), app.run_test(size=size, notifications=True) as pilot:
            driver = Driver(pilot)
            if settled:
                await driver.until("policy" if workspace.path.exists() else "decisiontool demo")
                await driver.settle()
            yield driver

    return open_it


@pytest.fixture
def anyio_backend():
    return "asyncio"
