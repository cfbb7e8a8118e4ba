"""One line of a terminal, redrawn in place."""

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_WIDEST_BAR = 40
_TEXT_WIDTH = 64  # Room for the title and the figures, so that the bar keeps its width.


class Bar:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live: Live | None = None

    @classmethod
    def on_a_terminal(cls) -> "Bar | None":
        console = Console()
        return cls(console) if console.is_interactive else None

    def show(self, title: str, share: float, text: str) -> None:
        width = max(4, min(_WIDEST_BAR, self._console.width - _TEXT_WIDTH))
        line = Table.grid(padding=(0, 1))
        # Text, unlike str, is never read as markup.
        line.add_row(Text(title, "bold"), ProgressBar(1, share, width), Text(text))
        if self._live is None:
            # No thread redraws it, and the user's own prints do not pass through rich.
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._live.update(line, refresh=True)

    def clear(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None
