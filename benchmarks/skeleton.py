"""A skeleton from an ASF file, posed by motion-capture channels, and drawn as a stick figure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

METRES = 0.0254 / 0.45
"""In one unit of the CMU files."""


@dataclass(frozen=True)
class Bone:
    parent: str
    offset: np.ndarray
    axis: Rotation
    freedoms: list[str]


def read_skeleton(path: Path) -> dict[str, Bone]:
    """The bones, each after its parent."""
    bones, hierarchy = path.read_text().split(":bonedata")[1].split(":hierarchy")
    fields = {}
    for block in re.findall(r"begin(.*?)\bend\b", bones, re.DOTALL):
        own = {words[0]: words[1:] for words in map(str.split, block.splitlines()) if words}
        fields[own["name"][0]] = own
    return {
        name: Bone(
            parent,
            np.array(fields[name]["direction"], float) * float(fields[name]["length"][0]),
            Rotation.from_euler("xyz", np.array(fields[name]["axis"][:3], float), degrees=True),
            fields[name].get("dof", []),
        )
        for parent, *children in filter(None, map(str.split, hierarchy.splitlines()))
        for name in children
    }


def joints(skeleton: Mapping[str, Bone], poses: pd.DataFrame) -> dict[str, np.ndarray]:
    """Where each bone ends, (frames, 3) in metres, with the root held over the origin."""
    turns = {
        "root": Rotation.from_euler(
            "xyz", poses[["root_3", "root_4", "root_5"]].to_numpy(copy=True), degrees=True
        )
    }
    ends = {"root": poses[["root_1"]].to_numpy() * [0, 1, 0]}
    for name, bone in skeleton.items():
        angles = np.zeros((len(poses), 3))
        for channel, freedom in enumerate(bone.freedoms):
            angles[:, "xyz".index(freedom[1])] = poses[f"{name}_{channel}"]
        own = bone.axis * Rotation.from_euler("xyz", angles, degrees=True) * bone.axis.inv()
        turns[name] = turns[bone.parent] * own
        ends[name] = ends[bone.parent] + turns[name].apply(bone.offset)
    return {name: METRES * end for name, end in ends.items()}


def animate(
    skeleton: Mapping[str, Bone], poses: pd.DataFrame, speed: np.ndarray, rate: int, path: Path
) -> None:
    """A side view over moving ground, beside the speed that drives it."""
    ends, travelled = joints(skeleton, poses), np.cumsum(speed) / rate
    figure = Figure(figsize=(5.4, 2.4), layout="constrained")
    stage, dial = figure.subplots(1, 2)
    stage.set(xlim=(-1, 1), ylim=(-0.1, 1.85), aspect="equal")
    stage.axis("off")
    stage.axhline(0, color="grey", lw=0.8)
    (ground,) = stage.plot([], [], "|", color="grey")
    colours = {"l": "#d9622b", "r": "#2a6fb0"}
    sides = {name: "" if name.startswith("lower") else name[0] for name in skeleton}
    sticks = {
        name: stage.plot([], [], color=colours.get(side, "#444444"), lw=2.5)[0]
        for name, side in sides.items()
    }
    (head,) = stage.plot([], [], "o", color="#444444", ms=11)
    seconds = np.arange(len(speed)) / rate
    dial.plot(seconds, speed, color="#444444")
    dial.set(xlabel="seconds", ylabel="speed (m/s)", ylim=(0, 4))
    dial.spines[["top", "right"]].set_visible(False)
    (now,) = dial.plot([], [], "o", color=colours["l"])
    figure.draw_without_rendering()
    figure.set_layout_engine("none")

    def show(frame: int) -> None:
        for name, stick in sticks.items():
            line = np.stack([ends[skeleton[name].parent][frame], ends[name][frame]])
            stick.set_data(line[:, 2], line[:, 1])
        head.set_data(*ends["head"][frame, [2, 1], None])
        ground.set_data((np.arange(2) - travelled[frame]) % 2 - 1, [-0.05] * 2)
        now.set_data([seconds[frame]], [speed[frame]])

    FuncAnimation(figure, show, len(poses)).save(path, PillowWriter(rate), dpi=80)
