"""Keeps the scripts' shared parts identical. Edit ddpg_her_bvn.py, then run `python tools/sync.py --fix`."""

import ast
import difflib
import re
import sys
from pathlib import Path

import tyro

ROOT = Path(__file__).parents[1]
SOURCE = "ddpg_her_bvn.py"
# The source has the paper's values for these, and the scripts that are not the paper's have their own.
TUNED = r"DEFAULTS|Args\.(tau|target_every|action_l2|exploration_noise|random_action_prob)"
# What makes each script what it is, as patterns for the names that `split` gives. All else is the source's text.
OWN = {
    "ddpg_her_mlp.py": ["__doc__", r"Critic\..*"],
    "td3_her_bvn.py": [
        "__doc__",
        TUNED,
        r"Args\.(policy_noise|noise_clip|policy_frequency)",
        r"Twins.*",
        r"Agent\.(__init__|critic_loss|actor_loss|update)",
    ],
    "sac_her_bvn.py": [
        "__doc__",
        TUNED,
        r"Args\.(alpha|autotune)",
        r"Twins.*",
        r"Actor\..*",
        r"Agent\.(__init__|act|alpha|critic_loss|actor_loss|update)",
    ],
    "ddpg_her_bvn_plus.py": [
        "__doc__",
        TUNED,
        r"Args\.(total_timesteps|jitter_prob|batch_size|learning_(starts|rate)|updates_per_step|gamma|eval_every)",
        r"Args\.decay_every|ends_in_rotation|lost",
        r"mlp|gap|between|explore|Actor\.__init__|Normalizer\.forward|Batch\.next_goal|HERBuffer\.sample",
        r"Agent\.(make_optimizer|observe|inputs|normalize|act|critic_loss|actor_loss|update)",
    ],
    "toy_umaze.py": [r"(?!mlp$|move_toward$).*"],
}


def name_of(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
        case ast.Expr(value=ast.Constant(value=str())):
            return "__doc__"
    return ast.unparse(node).splitlines()[0]


def split(text: str) -> dict[str, str]:
    """A file's statements and its classes' members by name, each with the comments and blank lines above it."""
    ends: dict[str, int] = {}

    def visit(body: list[ast.stmt], prefix: str) -> None:
        for i, node in enumerate(body):
            name = prefix + name_of(node)
            if name.endswith("__doc__") and i:  # a field's docstring belongs to the field
                name = next(reversed(ends))
            if isinstance(node, ast.ClassDef):
                ends[name] = node.lineno
                visit(node.body, f"{name}.")
            else:
                ends[name] = node.end_lineno

    body = ast.parse(text).body
    ends["# header"] = body[0].lineno - 1
    visit(body, "")
    lines, starts = text.splitlines(keepends=True), [0, *ends.values()]
    return {name: "".join(lines[start:end]) for start, (name, end) in zip(starts, ends.items(), strict=False)}


def synced(source: str, copy: str, own: list[str]) -> str:
    """The source's text, with the copy's own parts in their places."""
    is_own = re.compile("|".join(own), re.DOTALL).fullmatch
    parts, copy_parts = {name: text for name, text in split(source).items() if not is_own(name)}, split(copy)
    order, position = list(parts), 0
    for name, text in copy_parts.items():
        if is_own(name):
            parts[name] = text
            order.insert(position, name)
        if name in order:
            position = order.index(name) + 1
    return "".join(parts[name] for name in order)


def main(fix: bool = False) -> None:
    """Prints how each copy differs from what it should be.

    Args:
        fix: rewrite the copies
    """
    source, stale = (ROOT / SOURCE).read_text("utf-8"), []
    for name, own in OWN.items():
        old = (ROOT / name).read_text("utf-8")
        if (new := synced(source, old, own)) != old:
            stale.append(name)
            sys.stdout.writelines(difflib.unified_diff(old.splitlines(True), new.splitlines(True), name, name))
            if fix:
                (ROOT / name).write_text(new, "utf-8")
    if stale and not fix:
        sys.exit(f"error: {', '.join(stale)} differ from {SOURCE}. Make the change there, and run this with --fix")


if __name__ == "__main__":
    tyro.cli(main)
