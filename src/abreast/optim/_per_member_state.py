"""The state dict of a `PerMember`."""

from __future__ import annotations

from itertools import islice
from typing import Any, NoReturn

from abreast._devices import CPU
from abreast._dispatch.gather import gather
from abreast.optim._left_behind import catch_up


def saved(optimizer: Any) -> dict[str, Any]:
    found: dict[str, Any] = {"state": {}, "param_groups": [], "members": [], "frozen": list(optimizer._stopped)}
    for row, own in enumerate(optimizer._own):
        rest = list(map(dict, own.state()))
        found["state"][row] = [each.pop("state") for each in rest]
        found["param_groups"] += [group for each in rest for group in each.pop("param_groups")]
        forms = {"origin": own.origin, "layout": own.layout(), "shapes": own.shapes(), "trained": own.trained}
        found["members"].append({**forms, "rest": rest})
    if optimizer._ensemble._dealing is None:
        return found
    # torch.distributed.checkpoint takes a tuple in one piece, and so can load state that is not there yet.
    here = {str(row): tuple(gather(x, CPU)) for row, x in found["state"].items() if optimizer._is_here(row)}
    return {"state": here, **{key: tuple(found[key]) for key in ("param_groups", "members", "frozen")}}


def load(optimizer: Any, state_dict: dict[str, Any]) -> None:
    saved = state_dict.get("members", ())
    if not len(saved) == len(optimizer._own) == len(optimizer._ensemble):
        _refuse(f"it is for {len(saved)} members of a PerMember, and the ensemble has {len(optimizer._ensemble)}")
    optimizer._bind()
    members = list(optimizer._own)
    for row, each in enumerate(saved):
        if members[row].layout() != each["layout"] and members[row].origin != each["origin"]:
            members[row] = optimizer._made(row, each["origin"], members[row].trained)  # A copy of another kind.
        if (layout := members[row].layout()) != each["layout"]:
            _refuse(f"member {row} had the optimizers and groups {each['layout']}, and now has {layout}")
        if (shapes := members[row].shapes()) != each["shapes"]:
            _refuse(f"member {row} had parameters of the shapes {each['shapes']}, and now has {shapes}")
    before = [own.state() for own in members]
    try:
        groups = iter(state_dict["param_groups"])
        for row, (own, each) in enumerate(zip(members, saved, strict=True)):
            states = state_dict["state"].get(row, state_dict["state"].get(str(row)))
            if not optimizer._is_here(row):
                states = [{} for _ in each["rest"]]
            elif states is None:
                _refuse(f"it is another rank's, and lacks member {row}")
            parts = zip(each["rest"], states, each["layout"], strict=True)
            own.load([{**x, "state": state, "param_groups": list(islice(groups, len(y) - 1))} for x, state, y in parts])
    except BaseException:
        for own, state in zip(members, before, strict=True):
            own.load(state)
        raise
    is_rearranged = any(new is not old for new, old in zip(members, optimizer._own, strict=True))
    optimizer._own, optimizer._stopped = members, list(state_dict["frozen"])
    if is_rearranged:
        optimizer._arrange()
    catch_up(optimizer)


def _refuse(fault: str) -> NoReturn:
    raise ValueError(
        f"The optimizer's state cannot be loaded: {fault}. Load it into a PerMember that is made as the saved one was, "
        "for the same model and number of members, or start with a new optimizer."
    )
