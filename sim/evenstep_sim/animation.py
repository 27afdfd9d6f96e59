"""Episodes as a GIF: the sentence, the table from the side, and the three views that the policy gets."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from evenstep_sim import cameras
from evenstep_sim.episodes import Episode
from evenstep_sim.scene import RATE_HZ

_MAIN_WIDTH, _MAIN_HEIGHT, _BANNER_HEIGHT = 456, 324, 56
_VIEW_SIZE = (192, 108)
_VIEW_NAMES = ("wrist", "exterior 1", "exterior 2")
_WIDTH = _MAIN_WIDTH + _VIEW_SIZE[0]
_TICKS_A_FRAME, _LAST_FRAME_MS = 2, 900
_INK, _PAPER = (24, 26, 32), (255, 255, 255)
_LINE_CHARACTERS = 76


def write_animation(path: Path, episodes: Sequence[Episode]) -> None:
    frames, durations = zip(*(pair for episode in episodes for pair in _frames(episode)), strict=True)
    # With one palette and no dithering, what stands still is the same in each frame, and is stored once.
    samples = frames[:: max(len(frames) // 8, 1)]
    sheet = Image.new("RGB", (_WIDTH, len(samples) * frames[0].height))
    for index, frame in enumerate(samples):
        sheet.paste(frame, (0, index * frame.height))
    palette = sheet.quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(path, save_all=True, append_images=rest, duration=durations, loop=0, optimize=True)


def _frames(episode: Episode) -> Iterator[tuple[Image.Image, int]]:
    """Each with its milliseconds on screen."""
    last = len(episode.poses) - 1
    for tick in range(0, last, _TICKS_A_FRAME):
        yield _frame(episode, tick, ""), 1000 * _TICKS_A_FRAME // RATE_HZ
    yield _frame(episode, last, "reached" if episode.success else "missed"), _LAST_FRAME_MS


def _frame(episode: Episode, tick: int, outcome: str) -> Image.Image:
    state = episode.scene, episode.poses[tick][:7], float(episode.poses[tick][7])
    frame = Image.new("RGB", (_WIDTH, _BANNER_HEIGHT + _MAIN_HEIGHT), _INK)
    frame.paste(Image.fromarray(cameras.spectator_view(*state, _MAIN_HEIGHT, _MAIN_WIDTH)), (0, _BANNER_HEIGHT))
    draw = ImageDraw.Draw(frame)
    for index, (name, view) in enumerate(zip(_VIEW_NAMES, cameras.views(*state), strict=True)):
        left, top = _MAIN_WIDTH, _BANNER_HEIGHT + index * _VIEW_SIZE[1]
        frame.paste(Image.fromarray(view).resize(_VIEW_SIZE, Image.Resampling.NEAREST), (left, top))
        draw.rectangle((left, top, _WIDTH, top + _VIEW_SIZE[1]), outline=_INK)
        _label(draw, (left + 5, top + 2), name, 11)
    _label(draw, (10, frame.height - 26), f"{(tick + 1) / RATE_HZ:.1f} s  {outcome}".strip(), 15)
    sentence = textwrap.fill(episode.prompt, _LINE_CHARACTERS, max_lines=2, placeholder=" ...")
    centre, font = (_WIDTH / 2, _BANNER_HEIGHT / 2), ImageFont.load_default(17)
    draw.multiline_text(centre, sentence, _PAPER, font, anchor="mm", align="center")
    return frame


def _label(draw: ImageDraw.ImageDraw, corner: tuple[int, int], text: str, size: int) -> None:
    font = ImageFont.load_default(size)
    left, top, right, bottom = draw.textbbox(corner, text, font)
    draw.rectangle((left - 4, top - 4, right + 4, bottom + 3), _INK)
    draw.text(corner, text, _PAPER, font)
