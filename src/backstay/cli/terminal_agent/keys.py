"""Reads the keyboard while a run works: Esc interrupts it, and a line steers it. This module is slow to import."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator

from prompt_toolkit.input import Input, create_input
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys

# An Esc that nothing follows for so long is the key itself, and not the start of an arrow's sequence.
_ESCAPE_SECONDS = 0.1
_ENTER = (Keys.ControlM, Keys.ControlJ)


class Keyboard:
    """What is typed during a run. `line` has not been entered yet. The two callbacks are called on another thread."""

    def __init__(self, *, interrupt: Callable[[], None], enter: Callable[[str], None]) -> None:
        self.line = ""
        self._interrupt = interrupt
        self._enter = enter

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Read keys while the block runs. They are not echoed, so show `line`."""
        source = create_input()
        loop = asyncio.new_event_loop()
        stop = loop.create_future()
        thread = threading.Thread(target=loop.run_until_complete, args=[self._listen(source, stop)], daemon=True)
        with source.raw_mode(), contextlib.closing(loop):
            thread.start()
            try:
                yield
            finally:
                loop.call_soon_threadsafe(stop.set_result, None)
                thread.join()

    async def _listen(self, source: Input, stop: "asyncio.Future[None]") -> None:
        def read() -> None:
            self._press(source.read_keys())
            asyncio.get_running_loop().call_later(_ESCAPE_SECONDS, lambda: self._press(source.flush_keys()))

        with source.attach(read):
            await stop

    def _press(self, presses: list[KeyPress]) -> None:
        """Act on keys that arrived together. So an Esc before another is Alt, and an Enter before another is pasted."""
        for place, press in enumerate(presses):
            is_last = place == len(presses) - 1
            has_alt = place > 0 and presses[place - 1].key == Keys.Escape
            if press.key == Keys.ControlC or (press.key == Keys.Escape and is_last):
                self._interrupt()
            elif press.key in _ENTER and (has_alt or not is_last):
                self.line += "\n"
            elif press.key in _ENTER:
                line, self.line = self.line.strip(), ""
                if line:
                    self._enter(line)
            elif press.key == Keys.Backspace:
                self.line = self.line[:-1]
            elif press.key == Keys.ControlW:
                self.line = self.line[: self.line.rstrip().rfind(" ") + 1]
            elif press.key == Keys.ControlU:
                self.line = ""
            elif press.key in (Keys.BracketedPaste, Keys.Tab) or not isinstance(press.key, Keys):
                self.line += press.data
