"""What is recorded in tests of killed recordings. Every value and frame tells which take and step it is of.

A take is one attempt at an episode. After a kill, the next take may get the same episode number.
"""

import numpy as np

FPS, SIZE = 30, (64, 64)
CAMERAS = ("observation.images.top", "observation.images.wrist")
_BITS, _CELL = 8, 8


def features(storage="video"):
    joints = {"dtype": "float32", "shape": (3,), "names": ["take", "step", "noise"]}
    picture = {"dtype": storage, "shape": (*SIZE, 3), "names": ["height", "width", "channels"]}
    others = {"next.done": {"dtype": "bool", "shape": (1,), "names": None}}
    return {"action": joints, "observation.state": joints, **others, **dict.fromkeys(CAMERAS, picture)}


def task_of(take):
    return ("pick up the cube", "öffne die Tür")[take // 2 % 2]


def values_of(take, step):
    noise = np.random.default_rng([take, step]).random(2)
    return {
        "action": np.array([take, step, noise[0]], np.float32),
        "observation.state": np.array([-take, -step, noise[1]], np.float32),
        "next.done": np.array([step % 3 == 2]),
    }


def frame_of(take, step, camera):
    """A scene of the take's own, under two rows of black and white cells that spell the take and the step."""
    scene = np.random.default_rng([take, CAMERAS.index(camera)]).integers(0, 256, (2, 2, 3), np.uint8)
    frame = scene.repeat(SIZE[0] // 2, 0).repeat(SIZE[1] // 2, 1)
    cells = (np.array([[take], [step ^ step >> 1]]) >> np.arange(_BITS) & 1) * 255  # one cell changes with each step
    frame[: 2 * _CELL] = cells.repeat(_CELL, 0).repeat(_CELL, 1)[..., None]
    return frame


def step_of(take, step):
    frames = {camera: frame_of(take, step, camera) for camera in CAMERAS}
    return {**values_of(take, step), **frames, "task": task_of(take)}


def spelled_in(frame):
    """Return the take and the step that a frame shows, also after a lossy codec."""
    cells = frame[_CELL // 2 : 2 * _CELL : _CELL, _CELL // 2 :: _CELL].mean(axis=2) > 127
    take, code = (cells << np.arange(_BITS)).sum(axis=1).tolist()
    return take, next(step for step in range(1 << _BITS) if step ^ step >> 1 == code)
