"""The screens that open over a view: a list to pick from, a form, and the help."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Label, OptionList, Static

from decisiontool.errors import InputError
from decisiontool.escaping import escape_controls, escape_multiline

_CLOSE: list[BindingType] = [Binding("escape", "dismiss", "Close")]


def _titled(box: Any, title: str, keys: str) -> Any:
    box.border_title, box.border_subtitle = Text(escape_controls(title)), Text(keys)
    return box


class PickDialog(ModalScreen[str]):
    AUTO_FOCUS = "*"
    BINDINGS = _CLOSE

    def __init__(self, title: str, names: Sequence[str], current: str | None) -> None:
        super().__init__()
        self._heading, self._names, self._current = title, names, current

    def compose(self) -> ComposeResult:
        choices = OptionList(
            *(Text(escape_controls(name)) for name in self._names), classes="dialog"
        )
        choices.highlighted = (
            self._names.index(self._current) if self._current in self._names else 0
        )
        yield _titled(choices, self._heading, "enter picks, esc cancels")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._names[event.option_index])


class FormDialog(ModalScreen[None]):
    """Stays open, with the reason, for as long as `accept` refuses its texts."""

    AUTO_FOCUS = "Input"
    BINDINGS = _CLOSE

    def __init__(
        self, title: str, about: str, fields: Mapping[str, str], accept: Callable[..., object]
    ) -> None:
        super().__init__()
        self._heading, self._about, self._fields, self._accept = title, about, fields, accept

    def compose(self) -> ComposeResult:
        with _titled(Vertical(classes="dialog"), self._heading, "enter goes on, esc cancels"):
            yield Static(Text(escape_multiline(self._about)))
            for name, value in self._fields.items():
                yield Horizontal(Label(name), Input(value, compact=True), classes="field")
            yield Static(id="problem")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        inputs = list(self.query(Input))
        if event.input is not inputs[-1]:
            self.focus_next()
            return
        try:
            then = self._accept(*(each.value.strip() for each in inputs))
        except InputError as error:
            self.query_one("#problem", Static).update(Text(escape_controls(error.summary)))
            return
        self.dismiss()
        if isinstance(then, ModalScreen):
            self.app.push_screen(then)


class ConfirmDialog(ModalScreen[None]):
    """Cancel has the focus, so that an Enter too many does nothing."""

    AUTO_FOCUS = "#cancel"
    BINDINGS: ClassVar[list[BindingType]] = [
        *_CLOSE,
        Binding("left", "app.focus_previous", show=False),
        Binding("right", "app.focus_next", show=False),
    ]

    def __init__(self, title: str, about: str, choices: Mapping[str, Callable[[], object]]) -> None:
        super().__init__()
        self._heading, self._about, self._choices = title, about, choices

    def compose(self) -> ComposeResult:
        with _titled(Vertical(classes="dialog"), self._heading, "arrows choose, enter confirms"):
            yield Static(Text(escape_multiline(self._about)))
            with Horizontal(classes="buttons"):
                yield Button("Cancel", id="cancel", compact=True)
                for name in self._choices:
                    yield Button(name, "primary", name=name, compact=True)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        self.dismiss()
        if event.button.name:
            self._choices[event.button.name]()


class HelpDialog(ModalScreen[None]):
    AUTO_FOCUS = "*"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss", "Close")]

    def __init__(self, sections: Iterable[tuple[str, str, Sequence[tuple[str, str]]]]) -> None:
        """Each section has a title, a text, and keys with what they do."""
        super().__init__()
        self._sections = list(sections)

    def compose(self) -> ComposeResult:
        with _titled(VerticalScroll(classes="dialog"), "Help", "arrows scroll, esc closes"):
            for title, about, keys in self._sections:
                table = Table.grid(padding=(0, 2))
                table.add_column(style="bold", min_width=12, justify="right")
                for key, does in keys:
                    table.add_row(Text(key), Text(does))
                yield Static(Text(title), classes="heading")
                yield Static(Text(about))
                yield Static(table, classes="keys")
