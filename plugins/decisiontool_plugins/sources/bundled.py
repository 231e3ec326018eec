"""Exposes each file in `recipes` as a Source with the same name.

Each data set remains under its owners' licence.
"""

from functools import cache
from pathlib import Path

from decisiontool.data.recipe import Recipe
from decisiontool.data.sources import Reader, Source
from decisiontool_plugins.sources import documents, mail, visual_qa

_FOLDER = Path(__file__).parent / "recipes"
_READERS: dict[str, Reader] = {
    "clevr": visual_qa.read_clevr,
    "contract_nli": documents.read_contract_nli,
    "esci": documents.read_esci,
    "nazario": mail.read_nazario,
    "screenqa": visual_qa.read_screenqa,
    "spamassassin": mail.read_spamassassin,
}


@cache
def load_recipe(name: str) -> Recipe:
    return Recipe.read(_FOLDER / f"{name}.toml")


def __getattr__(name: str) -> Source:
    if not (_FOLDER / f"{name}.toml").is_file():
        raise AttributeError(name)
    return Source(load_recipe(name), _READERS.get(name))
