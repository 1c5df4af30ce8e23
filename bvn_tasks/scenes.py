"""The bin, box and drawer, built from boxes on the Fetch robot's table. The sizes follow Ge Yang's gym-fetch."""

from collections.abc import Sequence

import mujoco

type Vector = Sequence[float]
type Part = tuple[Vector, Vector]  # half-sizes and position

TABLE_TOP = 0.4
ORIGIN = (0, 0, 0)
SIGNS = (-1, 1)
HEAVY = 100_000  # kg/m³

FLOOR: list[Part] = [((0.1, 0.1, 0.005), ORIGIN)]
BIN = [
    *FLOOR,
    *(((0.1, 0.005, 0.01), (0, 0.1 * sign, 0.005)) for sign in SIGNS),
    *(((0.005, 0.1, 0.025), (0.1 * sign, 0, 0.0125)) for sign in SIGNS),
]
BOX = [
    *FLOOR,
    *(((0.1, 0.01, 0.05), (0, 0.1 * sign, 0.05)) for sign in SIGNS),
    *(((0.01, 0.1, 0.05), (0.1 * sign, 0, 0.05)) for sign in SIGNS),
]
LID = [((0.09, 0.09, 0.01), ORIGIN), ((0.11, 0.11, 0.005), (0, 0, 0.01)), ((0.06, 0.01, 0.03), (0, 0, 0.03))]
CABINET = [
    ((0.12, 0.11, 0.005), (0, 0, 0.1775)),
    *(((0.01, 0.11, 0.09), (0.125 * sign, 0, 0.09)) for sign in SIGNS),
]
HANDLE = (0, -0.16, 0.085)
WOOD, BLUE, DARK = (0.72, 0.53, 0.3, 1), (0.2, 0.45, 0.75, 1), (0.2, 0.2, 0.2, 1)


def add_body(parent: mujoco.MjsBody, name: str, parts: Sequence[Part], color: Vector, density: float) -> mujoco.MjsBody:
    body = parent.add_body(name=name)
    for size, position in parts:
        body.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=size, pos=position, rgba=color, density=density)
    return body


def add_free_body(
    spec: mujoco.MjSpec, name: str, parts: Sequence[Part], color: Vector, density: float = 1000
) -> mujoco.MjsBody:
    body = add_body(spec.worldbody, name, parts, color, density)
    body.pos = (3 + len(spec.bodies), 0, 0.1)  # out of the way until the first reset
    body.add_joint(name=f"{name}:joint", type=mujoco.mjtJoint.mjJNT_FREE, damping=0.01)
    return body


def add_bin(spec: mujoco.MjSpec) -> None:
    add_free_body(spec, "container", BIN, WOOD)
    cube = add_free_body(spec, "object0", [((0.025, 0.025, 0.025), ORIGIN)], DARK, density=2 / 0.05**3)
    cube.add_site(name="object0")


def add_box(spec: mujoco.MjSpec) -> None:
    add_free_body(spec, "container", BOX, WOOD, HEAVY)
    add_free_body(spec, "object0", LID, BLUE).add_site(name="object0")


def add_drawer(spec: mujoco.MjSpec) -> None:
    cabinet = add_free_body(spec, "container", CABINET, WOOD, HEAVY)
    drawer = add_body(cabinet, "object0", [*BOX, ((0.06, 0.01, 0.01), HANDLE)], BLUE, 1000)
    drawer.pos = (0, 0, 0.05)
    slide = mujoco.mjtJoint.mjJNT_SLIDE
    drawer.add_joint(name="object0:joint", type=slide, axis=(0, -1, 0), range=(0, 0.2), damping=0.3)
    drawer.add_site(name="object0", pos=HANDLE)


def empty_table(pick_and_place_xml: str) -> mujoco.MjSpec:
    """PickAndPlace's scene, with a larger table and no cube."""
    spec = mujoco.MjSpec.from_file(pick_and_place_xml)
    spec.delete(spec.body("object0"))
    table = spec.body("table0")
    table.pos, table.geoms[0].size = (1.35, 0.75, TABLE_TOP / 2), (0.35, 0.55, TABLE_TOP / 2)
    return spec
