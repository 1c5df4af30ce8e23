"""Scripted controllers that prove the extension tasks can be solved from their observations."""

import numpy as np

OPEN, CLOSED = 1, -1


def carry(obs, grip_height, travel_height, opening=OPEN):
    """Grips the thing from above, lifts it clear of the container, and takes it to the goal."""

    def go(target, fingers, tolerance, patience):
        for _ in range(patience):
            error = target() - obs["observation"][:3]
            if np.linalg.norm(error) < tolerance:
                return
            # The finger action is a change of position, so a half-open hand needs feedback.
            hand = np.clip(10 * (fingers - obs["observation"][9]), -1, 1) if 0 < fingers < 1 else fingers
            yield np.append(20 * error / max(1, 20 * abs(error).max()), hand)

    def grip_point():
        return obs["achieved_goal"] + (0, 0, grip_height)

    def goal_point():
        return obs["desired_goal"] + obs["observation"][:3] - obs["achieved_goal"]

    def above(point):
        return lambda: np.append(point()[:2], max(travel_height, point()[2]))

    yield from go(above(lambda: obs["observation"][:3]), opening, 0.02, 3)
    yield from go(above(grip_point), opening, 0.008, 12)
    yield from go(grip_point, opening, 0.006, 8)
    yield from go(grip_point, CLOSED, 0, 3)
    if opening == OPEN:
        yield from go(above(lambda: obs["observation"][:3]), CLOSED, 0.02, 6)
        yield from go(above(goal_point), CLOSED, 0.015, 12)
    yield from go(goal_point, CLOSED, 0, 50)


SETTINGS = {"Bin": (0.005, 0.53), "Box": (0.045, 0.6), "Drawer": (0.0, 0.58, 0.025)}


def play(env, task, seed):
    """Returns whether the controller succeeded, at the episode's last step."""
    obs, _ = env.reset(seed=seed)
    for action in carry(obs, *next(value for name, value in SETTINGS.items() if task.startswith(name))):
        new_obs, _, _, truncated, info = env.step(action.astype(np.float32))
        obs |= new_obs
        if truncated:
            return bool(info["is_success"])
