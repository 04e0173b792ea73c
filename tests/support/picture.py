"""docs/inspect.png: what `featkit inspect` prints for a committed clip. `make docs` runs this."""

import os
import tempfile
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from tests.support.files import CLIPS, ROOT, run

COLUMNS, WIDTH, HEIGHT, MARGIN = 96, 9, 18, 12
COMMAND = "inspect out.scp spk1-utt1"


def terminal_output():
    terminal = {
        "FORCE_COLOR": "1",
        "COLORTERM": "truecolor",
        "TERM": "xterm",
        "COLUMNS": str(COLUMNS),
    }
    with tempfile.TemporaryDirectory() as folder:
        run("fbank", CLIPS, "out.ark", "out.scp", cwd=folder)
        return run(*COMMAND.split(), cwd=folder, env=os.environ | terminal).stdout.decode()


def draw(text):
    lines, console = Text.from_ansi(text).split(), Console()
    size = COLUMNS * WIDTH + 2 * MARGIN, len(lines) * HEIGHT + 2 * MARGIN
    image = Image.new("RGB", size, MONOKAI.background_color)
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf"), 15)
    pen = ImageDraw.Draw(image)
    for row, line in enumerate(lines):
        for column, character in enumerate(line.plain):
            style = line.get_style_at_offset(console, column)
            colour = style.color.get_truecolor(MONOKAI) if style.color else MONOKAI.foreground_color
            x, y = MARGIN + column * WIDTH, MARGIN + row * HEIGHT
            if character == "▀":
                pen.rectangle((x, y, x + WIDTH - 1, y + HEIGHT - 1), style.bgcolor.get_truecolor())
                pen.rectangle((x, y, x + WIDTH - 1, y + HEIGHT // 2 - 1), colour)
            else:
                pen.text((x, y), character, colour, font)
    return image


if __name__ == "__main__":
    draw(f"$ featkit {COMMAND}\n{terminal_output()}").save(ROOT / "docs/inspect.png", optimize=True)
