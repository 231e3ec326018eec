"""Import, inspect, export and erase the interactions of a log."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decisiontool.workflows.context import Context, store_errors

if TYPE_CHECKING:
    from decisiontool import flips
    from decisiontool.data import option_lists
    from decisiontool.data.feedback_files import Source
    from decisiontool.workflows.erasing import Erased
    from decisiontool.workflows.export import Exported
    from decisiontool.workflows.housekeeping import Removed
    from decisiontool.workflows.importing import Imported
    from decisiontool.workflows.logs import LogStats, LogSummary
    from decisiontool.workflows.outcomes import Recorded
    from decisiontool.workflows.scoping import When, Where
    from decisiontool.workflows.settling import Settling
    from decisiontool.workflows.suspect_picks import SuspectPicks
    from decisiontool.workflows.suspects import Suspects


class LogMethods(Context):
    @store_errors()
    def import_log(
        self,
        source: Source,
        *,
        options: option_lists.Given | None = None,
        fields: str | Sequence[str] = (),
        skip_invalid: bool = False,
        rejects_file: str | Path | None = None,
        append: bool = False,
        dry_run: bool = False,
        **dialect: Any,
    ) -> Imported:
        """Add the interactions of a file, or of an iterable of dicts, to the log.

        A row that the log already has counts as a duplicate, but its outcome is still recorded.

        Args:
            options: The options to offer for rows that list none.
            fields: The columns that are structured inputs, each as NAME or NAME:TYPE. The log
                remembers them, and reads them from later files too.
            skip_invalid: Import the valid rows even if some rows are invalid.
            rejects_file: Where to write the invalid rows.
            append: Add duplicates again, as new interactions.
            dialect: How to read the source: `format`, `columns`, `encoding`, `right`, `wrong`,
                `pending`, `pending_if`, `date_order` and `timezone`.
        """
        from decisiontool.workflows.importing import import_log

        return import_log(
            self,
            source,
            options=options,
            fields=fields,
            skip_invalid=skip_invalid,
            rejects_file=rejects_file,
            append=append,
            dry_run=dry_run,
            **dialect,
        )

    @store_errors()
    def log_outcome(
        self,
        id: str,
        outcome: bool | str | None = None,
        *,
        correction: str | None = None,
        action: str | None = None,
        question: str | None = None,
        label: str | None = None,
        time: datetime | str | None = None,
    ) -> Recorded:
        """Record whether an action was right, or the right answer, or both.

        Args:
            id: The id of the interaction.
            correction: The right answer.
            action: The action that was really taken, if it differs from the logged one.
            time: When the outcome became known. The default is now.
        """
        from decisiontool.workflows.outcomes import log_outcome

        return log_outcome(
            self,
            id,
            outcome,
            correction=correction,
            action=action,
            question=question,
            label=label,
            time=time,
        )

    @store_errors()
    def log_outcomes(
        self,
        source: Source,
        *,
        skip_invalid: bool = False,
        rejects_file: str | Path | None = None,
        **dialect: Any,
    ) -> Recorded:
        """Record the outcomes of a file, or of an iterable of dicts, in one transaction.

        Args:
            source: Rows with `id`, and any of `outcome`, `correction`, `action`, `question`,
                `label` and `time`.
            dialect: How to read the source, as for `import_log`.
        """
        from decisiontool.workflows.outcomes import log_outcomes

        return log_outcomes(
            self, source, skip_invalid=skip_invalid, rejects_file=rejects_file, **dialect
        )

    @store_errors()
    def list_logs(self) -> list[LogSummary]:
        """List the workspace's logs, oldest first."""
        from decisiontool.workflows.logs import list_logs

        return list_logs(self)

    @store_errors()
    def use_log(self, name: str) -> None:
        """Make a log the one that commands use by default."""
        from decisiontool.workflows.logs import use_log

        use_log(self, name)

    @store_errors()
    def remove_log(self, name: str, *, dry_run: bool = False) -> Removed:
        """Remove a log with its outcomes, audit records and runs."""
        from decisiontool.workflows.housekeeping import remove_log

        return remove_log(self, name, dry_run=dry_run)

    @store_errors()
    def log_stats(self, *, since: When = None, until: When = None, where: Where = None) -> LogStats:
        """Count the log's rows by option and over time, and say whether they can train a head."""
        from decisiontool.workflows.logs import log_stats
        from decisiontool.workflows.scoping import RowFilter

        return log_stats(self, RowFilter(since, until, where))

    @store_errors()
    def log_suspects(
        self,
        head: str | None = None,
        *,
        top: int = 20,
        flip_rate: flips.Given | None = None,
        picks: bool = False,
    ) -> Suspects | SuspectPicks:
        """List the logged outcomes that a head finds least likely. The log is not changed.

        A row that the head trained on is judged by the head that it started from. A row with a
        correction came from a person, and is never listed.

        Args:
            head: The default is the newest run.
            top: How many rows to list.
            picks: List the picks that are most likely wrong. A log with no outcomes always gets
                this list.
        """
        from decisiontool.workflows.suspects import suspects

        return suspects(self, head, top=top, flip_rate=flip_rate, picks=picks)

    @store_errors()
    def export_log(
        self,
        output: str | Path = "-",
        *,
        format: str | None = None,
        split: str | None = None,
        sample: int | None = None,
        since: When = None,
        until: When = None,
        where: Where = None,
    ) -> Exported:
        """Write the log's interactions, oldest first and without gold labels.

        Args:
            output: A file, or `-` for stdout.
            split: Write this labelled split instead of the interactions.
            sample: Keep this many of the split's records, the same ones that `evaluate` samples.
        """
        from decisiontool.workflows.export import export_log
        from decisiontool.workflows.scoping import RowFilter

        row_filter = RowFilter(since, until, where)
        return export_log(self, output, format, split, sample, row_filter)

    @store_errors()
    def settle(self, time: str | timedelta | None = None, *, infer_right: bool = False) -> Settling:
        """Set or show how long the log waits for outcomes before a row is used for learning.

        Args:
            time: The settling time, or `off` to remove it. None only returns the current setting.
            infer_right: Count a settled action that has no outcome as right.
        """
        from decisiontool.workflows.settling import settle

        return settle(self, time, infer_right=infer_right)

    @store_errors()
    def erase(
        self,
        ids: str | Sequence[str] = (),
        *,
        subject: str | Sequence[str] = (),
        older_than: When = None,
        dry_run: bool = False,
    ) -> Erased:
        """Erase the content of interactions. This can't be undone.

        Their ids, actions and outcomes stay, and so does the audit chain.

        Args:
            subject: Erase the interactions of these subjects, in every log.
            older_than: Erase the interactions before this moment, or older than this duration.
        """
        from decisiontool.workflows.erasing import erase

        return erase(self, ids, subject=subject, older_than=older_than, dry_run=dry_run)
