"""Defines the dialogs that open over a view: a list, a form, a confirmation and the help."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, TypeVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Button, Input, Label, OptionList, Static

from decisiontool.errors import InputError
from decisiontool.escaping import escape_controls, escape_multiline

_Box = TypeVar("_Box", bound=Widget)

_CLOSE: list[BindingType] = [Binding("escape", "dismiss", "Close")]


def _add_border(box: _Box, title: str, keys: str) -> _Box:
    box.border_title, box.border_subtitle = Text(escape_controls(title)), Text(keys)
    return box


class PickDialog(ModalScreen[str]):
    AUTO_FOCUS = "*"
    BINDINGS = _CLOSE

    def __init__(self, title: str, names: Sequence[str], current: str | None) -> None:
        super().__init__()
        self._heading, self._names, self._current = title, names, current

    def compose(self) -> ComposeResult:
        names = self._names
        choices = OptionList(*(Text(escape_controls(name)) for name in names), classes="dialog")
        choices.highlighted = names.index(self._current) if self._current in names else 0
        yield _add_border(choices, self._heading, "enter picks, esc cancels")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._names[event.option_index])


class FormDialog(ModalScreen[None]):
    """A form that passes its values to `accept`.

    If `accept` raises `InputError`, the form stays open and shows the error. If it returns a
    dialog, that dialog opens next.
    """

    AUTO_FOCUS = "Input"
    BINDINGS = _CLOSE

    def __init__(
        self, title: str, about: str, fields: Mapping[str, str], accept: Callable[..., object]
    ) -> None:
        super().__init__()
        self._heading, self._about, self._fields, self._accept = title, about, fields, accept

    def compose(self) -> ComposeResult:
        with _add_border(Vertical(classes="dialog"), self._heading, "enter continues, esc cancels"):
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
            next_screen = self._accept(*(field.value.strip() for field in inputs))
        except InputError as error:
            self.query_one("#problem", Static).update(Text(escape_controls(error.summary)))
            return
        self.dismiss()
        if isinstance(next_screen, ModalScreen):
            self.app.push_screen(next_screen)


class ConfirmDialog(ModalScreen[None]):
    """A choice of actions. Cancel has the focus, so that a stray Enter changes nothing."""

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
        with _add_border(
            Vertical(classes="dialog"), self._heading, "arrows choose, enter confirms"
        ):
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
        """Take sections that each have a title, a text, and pairs of a key and its effect."""
        super().__init__()
        self._sections = list(sections)

    def compose(self) -> ComposeResult:
        with _add_border(VerticalScroll(classes="dialog"), "Help", "arrows scroll, esc closes"):
            for title, about, keys in self._sections:
                table = Table.grid(padding=(0, 2))
                table.add_column(style="bold", min_width=12, justify="right")
                for key, description in keys:
                    table.add_row(Text(key), Text(description))
                yield Static(Text(title), classes="heading")
                yield Static(Text(about))
                yield Static(table, classes="keys")
