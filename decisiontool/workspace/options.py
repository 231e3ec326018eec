"""List and edit the options of a log's questions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from decisiontool.workflows.context import Context, store_errors

if TYPE_CHECKING:
    from decisiontool.schema.records import Content
    from decisiontool.workflows.options import OptionChange, OptionSummary
    from decisiontool.workflows.scoping import When


class OptionMethods(Context):
    @store_errors()
    def list_options(self, *, question: str | None = None) -> list[OptionSummary]:
        """List the options of the log's choices, and the labels of its independent questions."""
        from decisiontool.workflows.options import list_options

        return list_options(self, question=question)

    @store_errors()
    def add_option(
        self,
        name: str,
        description: Content | None = None,
        *,
        since: When = None,
        question: str | None = None,
    ) -> OptionChange:
        """Offer a new option, from now on or from the moment `since`.

        An existing option gets the new description or date, and a retired option is offered again.
        """
        from decisiontool.workflows.options import add_option

        return add_option(self, name, description, since=since, question=question)

    @store_errors()
    def rename_option(self, old: str, new: str, *, question: str | None = None) -> OptionChange:
        """Rename an option. No probability changes, and the old name still refers to the option."""
        from decisiontool.workflows.options import rename_option

        return rename_option(self, old, new, question=question)

    @store_errors()
    def merge_option(self, option: str, into: str, *, question: str | None = None) -> OptionChange:
        """Count the history and the probability of `option` for `into`. This can't be undone."""
        from decisiontool.workflows.options import merge_option

        return merge_option(self, option, into, question=question)

    @store_errors()
    def retire_option(
        self, option: str, *, since: When = None, question: str | None = None
    ) -> OptionChange:
        """Stop offering an option and acting on it.

        Its history stays, and `add_option` brings it back.
        """
        from decisiontool.workflows.options import retire_option

        return retire_option(self, option, since=since, question=question)
