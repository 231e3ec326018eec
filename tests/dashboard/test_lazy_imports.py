import re
import subprocess
import sys


def test_the_dashboard_imports_no_torch_in_any_view(demo_workspace):
    script = """
import asyncio, sys
from decisiontool import Workspace
from decisiontool.dashboard.app import Dashboard

async def main():
    app = Dashboard(Workspace())
    async with app.run_test() as pilot:
        for key in "123456789":
            await pilot.press(key)
            while app.view is None or app.view.data is None:
                await pilot.pause(0.05)

asyncio.run(main())
print(*sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    loaded = set(re.findall(r"(?<!\S)\w+(?!\S)", done.stdout))
    assert "textual" in loaded
    assert not loaded & {"torch", "transformers", "matplotlib", "pandas"}
