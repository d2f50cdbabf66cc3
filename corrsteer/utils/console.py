"""Writes progress bars and status messages to standard error."""

import re
import sys
from typing import NoReturn

from tqdm import tqdm

BAR_FORMAT = "{desc}: {percentage:3.0f}% |{bar:20}| {n_fmt}/{total_fmt}, {remaining} left"
BAR_LINE = re.compile(r"% \|.*\| .* left\s*$")
# Escaped, so that the terminal does not interpret escape sequences in user data or replies.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def create_progress_bar(description: str, total: int) -> tqdm[NoReturn]:
    """Create a bar with the remaining time, which appears after two seconds."""
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        bar_format=BAR_FORMAT,
        delay=2,
        disable=total == 1,
        # A log file retains every update, so write fewer, and no cursor movements.
        mininterval=0.2 if is_terminal else 3,
        position=None if is_terminal else 0,
        smoothing=0.1,
    )


def escape_control_characters(text: object) -> str:
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], str(text))


def print_status(message: str) -> None:
    tqdm.write(escape_control_characters(message), file=sys.stderr)


def forward_output_line(line: str) -> None:
    """Print a line of a subprocess's output. On a terminal, progress bars redraw in place."""
    if not sys.stderr.isatty():
        print_status(line)
        return
    end = "" if BAR_LINE.search(line) else "\n"
    print("\r\x1b[K" + escape_control_characters(line), end=end, file=sys.stderr, flush=True)
