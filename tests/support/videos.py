"""Drawn videos of shapes on known paths."""

from fractions import Fraction

import av
import cv2
import numpy as np

HEIGHT, WIDTH = 96, 160
COLOURS = ((230, 40, 40), (40, 60, 230), (250, 220, 30))


def moving(count, shapes=(0, 1), height=HEIGHT, width=WIDTH, sway=20):
    """Circles (0) and squares (1) side by side, which drift up and down."""
    for number in range(count):
        picture = np.full((height, width, 3), (120, 170, 120), np.uint8)
        for place, shape in enumerate(shapes):
            x, y = 28 + 52 * place, round(height / 2 + sway * np.sin(number / 8 + place))
            if shape:
                cv2.rectangle(picture, (x - 18, y - 18), (x + 18, y + 18), COLOURS[place], cv2.FILLED)
            else:
                cv2.circle(picture, (x, y), 19, COLOURS[place], cv2.FILLED, cv2.LINE_AA)
        yield picture


def fading(model):
    """An image of a circle, and one in which it is so faint that it scores between 0.1 and 0.25."""
    clear, empty = next(moving(1, (0,))), next(moving(1, ()))
    low, high = 0, 1
    for _ in range(12):
        share = (low + high) / 2
        faint = cv2.addWeighted(clear, share, empty, 1 - share, 0)
        score = model.predict(faint, conf=0.01)[0].scores.max(initial=0)
        if 0.12 < score < 0.23:
            return clear, faint
        low, high = (share, high) if score < 0.2 else (low, share)
    raise AssertionError("no blend is faint enough")


def write(
    path,
    pictures,
    *,
    times=None,
    codec="h264",
    options=None,
    turn=None,
    sound_seconds=0,
    key_every=0,
    settings=None,
    **tags,
):
    """At 25 frames a second, or at `times` in milliseconds. `turn` is degrees anticlockwise and two flips.

    `tags` are set on the encoder, such as `pix_fmt` and `colorspace`.
    """
    pictures = list(pictures)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            codec, 25, settings or ({"preset": "veryfast"} if codec == "h264" else {})
        )
        stream.height, stream.width = pictures[0].shape[:2]
        stream.codec_context.thread_count = 1
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if key_every:
            stream.codec_context.gop_size = key_every
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(*turn)
        sound = container.add_stream("aac", 8000, layout="mono") if sound_seconds else None
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts, frame.time_base = (
                (times[number], Fraction(1, 1000)) if times else (number, Fraction(1, 25))
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if sound:
            silence = av.AudioFrame.from_ndarray(
                np.zeros((1, 8000 * sound_seconds), np.float32), "fltp", "mono"
            )
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*sound.encode(silence), *sound.encode(None)])
    return path


def read(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
