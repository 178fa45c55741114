"""A constant-velocity Kalman filter, for all tracks at once.

A pose is a box's centre, width, height and angle. Each of the five is filtered alone, and every noise is a share
of the box's size, so one 2 x 2 covariance serves them all. Only the centre has a velocity: a box that is being
hidden shrinks fast, and would go on to nothing.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtbuild.core.tasks.results import Result

MOTION = np.dtype(
    [("pose", float, 5), ("velocity", float, 2), ("covariance", float, (2, 2)), ("surprise", float)]
)
"""`surprise` is how far the last prediction of the centre was out, as a share of the size."""
# Variances of the pose and the velocity, in units of a detection's own. A newcomer's velocity is all but unknown.
_AT_FIRST, _EACH_FRAME = np.diag([4, 30]), np.diag([1, 0.1])
_STEP = np.array([[1.0, 1.0], [0.0, 1.0]])


def poses_of(result: Result) -> NDArray[Any]:
    low, high = result.boxes[:, :2].astype(float), result.boxes[:, 2:]
    angles = np.zeros(len(result)) if result.angles is None else result.angles
    return np.column_stack([(low + high) / 2, high - low, angles])


def aligned(poses: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
    """The same boxes, by the angles nearest to those of `like`. A quarter turn exchanges the sides."""
    quarters = np.round((poses[:, 4:] - like[:, 4:]) / (np.pi / 2))
    sides = np.where(quarters % 2, poses[:, [3, 2]], poses[:, 2:4])
    return np.hstack([poses[:, :2], sides, poses[:, 4:] - quarters * np.pi / 2])


def started(poses: NDArray[Any]) -> NDArray[Any]:
    motion = np.zeros(len(poses), MOTION)
    motion["pose"], motion["covariance"], motion["surprise"] = poses, _AT_FIRST, np.inf
    return motion


def advance(motion: NDArray[Any]) -> None:
    """Predict the next frame, in place."""
    motion["pose"][:, :2] += motion["velocity"]
    motion["covariance"] = _STEP @ motion["covariance"] @ _STEP.T + _EACH_FRAME


def corrected(motion: NDArray[Any], poses: NDArray[Any]) -> NDArray[Any]:
    motion, of_pose = motion.copy(), motion["covariance"][:, 0]
    error, gain = aligned(poses, motion["pose"]) - motion["pose"], of_pose / (of_pose[:, :1] + 1)
    motion["surprise"] = np.hypot(*error[:, :2].T) / poses[:, 2:4].min(axis=1)
    motion["pose"] += gain[:, :1] * error
    motion["velocity"] += gain[:, 1:] * error[:, :2]
    motion["covariance"] -= gain[:, :, None] * of_pose[:, None]
    return motion
