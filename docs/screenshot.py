"""Saves the README's dashboard screenshot, from a workspace made by `decisiontool demo`.

python docs/screenshot.py [WORKSPACE]
"""

import asyncio
import re
import sys
from pathlib import Path

from decisiontool import Workspace
from decisiontool.dashboard.app import Dashboard

SIZE = (118, 38)
KEY_PRESSES = (("space", "home", "space"), ("h",), ("3",), ("g",), ("1", "enter"))


async def main() -> None:
    app = Dashboard(Workspace(sys.argv[1] if sys.argv[1:] else None))
    async with app.run_test(size=SIZE) as pilot:
        for keys in ((), *KEY_PRESSES):
            await pilot.press(*keys)
            await pilot.pause(1)
            while not all(worker.is_finished for worker in app.workers):
                await pilot.pause(1)
        picture = app.export_screenshot(title="decisiontool dashboard", simplify=True)
    # The web font is removed, so that showing the picture makes no network request.
    picture = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)
    picture = picture.replace("Fira Code,", "Menlo, DejaVu Sans Mono, Consolas,")
    Path(__file__).with_name("dashboard.svg").write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    asyncio.run(main())
