"""A run's standing as one file, and the checks that stand between it and a resumed run."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purenet.core import TreeFile, encode, leaf_name
from purenet.train._average import widened
from purenet.train._plan import Plan
from purenet.train._standing import Ledger, Standing
from purenet.train.runs import _probes
from purenet.train.runs._fingerprint import have_same_floats
from purenet.train.runs._folder import RunError
from purenet.train.runs._identity import differences, stored_probe


def checkpoint(standing: Standing, head: Mapping[str, Any]) -> bytes:
    """`head` is the manifest without its epochs, so a checkpoint alone can restore a folder."""
    step_losses = np.concatenate([np.zeros(0), *standing.step_losses])
    tree = _tree(standing.train_state, standing.best, standing.open_values, step_losses)
    return encode(tree, {**head, "ledger": vars(standing.ledger)})


def restored(file: TreeFile, plan: Plan, start: Standing) -> Standing:
    ledger, leaves = Ledger(**file.notes["ledger"]), file.leaves
    begun = len(ledger.history) + bool(len(leaves["open_values"]))
    if plan.epochs is not None and plan.epochs < begun:
        raise RunError(
            f"cannot resume with {plan.epochs} epochs, as the run has reached epoch {begun}; "
            "ask for that many or more"
        )
    optimizer = plan.optimizers[ledger.stage]
    fresh = jax.eval_shape(optimizer.init, start.train_state.params)
    like = dataclasses.replace(start.train_state, opt_state=fresh)
    wanted = _tree(like, start.best, leaves["open_values"], leaves["step_losses"])
    # The first release trained weights in the types that they came in.
    wide = {leaf_name(p) for p, a in jax.tree.leaves_with_path(wanted) if a.dtype == np.float32}
    leaves = {name: widened(leaf) if name in wide else leaf for name, leaf in leaves.items()}
    try:
        tree = dataclasses.replace(file, leaves=leaves).like(wanted)
    except ValueError as error:
        raise RunError(f"cannot resume, as the model or the optimizer changed: {error}") from None
    if ledger.history and not plan.validates(len(ledger.history)):
        # That epoch was validated only because it was once the last.
        last = ledger.history[-1].items()
        ledger.history[-1] = {k: v for k, v in last if not k.startswith("validation_")}
    return Standing(
        train_state=tree["train_state"],
        best=tree["best"] and (tree["best"]["params"], tree["best"]["state"]),
        open_values=tree["open_values"],
        step_losses=[tree["step_losses"]],
        ledger=ledger,
    )


def check_same_run(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Refuses a resume that would be another run. Only the number of epochs is free."""
    changed = [
        *differences(old["settings"] | {"epochs": None}, new["settings"] | {"epochs": None}),
        *differences(old["data"], new["data"]),
    ]
    was, now = last_environment(old), new["environment"]
    upgraded = any(was[name] != now[name] for name in ("jax", "optax", "purenet_source"))
    doubtful: list[str] = []
    # Other shapes give other programs, which would only hide the cause.
    for name in [] if changed else {**old["programs"], **new["programs"]}:
        before, after = old["programs"].get(name), new["programs"].get(name)
        clauses = list(differences({name: before}, {name: after}))
        if not (clauses and upgraded and before and after):
            changed += clauses
        elif "probes" not in old:  # The first release stored none.
            (doubtful if have_same_floats(before, after) else changed).extend(clauses)
        elif not _compute_alike(old, new, name):
            changed += clauses
    if changed:
        raise RunError(
            f"cannot resume the run in {folder}, as {'; '.join(changed)}. "
            "Go back to what it had, or start a new run in another folder"
        )
    if doubtful:
        warnings.warn(
            f"{'; '.join(doubtful)}, or else this version of purenet, jax or optax traces it "
            f"otherwise; the run in {folder} resumes on the assumption that it is the same",
            stacklevel=2,
        )


def _compute_alike(old: Mapping[str, Any], new: Mapping[str, Any], name: str) -> bool:
    was, now = stored_probe(old, name), stored_probe(new, name)
    # Other constants may be another setting, such as an epsilon, that shows only faintly.
    same_floats = have_same_floats(old["programs"][name], new["programs"][name])
    tolerance = _probes.ROUNDING if same_floats else _probes.LAST_BITS
    return was is not None and now is not None and _probes.agree(was, now, tolerance)


def last_environment(head: Mapping[str, Any]) -> dict[str, Any]:
    """Each resume lists only what changed."""
    found = dict(head["environment"])
    for resume in head["resumes"]:
        found |= resume["environment"]
    return found


def _tree(train_state: Any, best: Any, open_values: Any, step_losses: Any) -> dict[str, Any]:
    return {
        "train_state": train_state,
        "best": best and {"params": best[0], "state": best[1]},
        "open_values": open_values,
        "step_losses": step_losses,
    }
