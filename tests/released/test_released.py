"""Files that release 0.1.0 (commit 4246810) wrote still open, and give the values that they gave then."""

import importlib
import io
import os
import pickletools
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from released.models import OPTIMIZERS, ensemble, train_step
from torch.testing import assert_close

import abreast
from abreast import _released

FOLDER = Path(__file__).parent / "4246810"
EXPECTED = torch.load(FOLDER / "expected.pt", weights_only=True)
X = EXPECTED["x"]

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.filterwarnings("ignore::abreast.SlowPathWarning")]


def unpickle(name):
    return torch.load(FOLDER / name, weights_only=False)


@pytest.mark.parametrize(("old", "new"), _released.NAMES.items())
def test_each_old_name_leads_to_its_target(old, new):
    try:
        target = _released._current(new)
    except AttributeError:
        pytest.fail(f"abreast.{new} has moved. Give its new place in NAMES, in src/abreast/_released.py.")
    module, _, name = old.rpartition(".")
    assert getattr(importlib.import_module(f"abreast.{module}"), name) is target


def test_no_empty_module_hides_a_real_one():
    source = Path(abreast.__file__).parent
    for module in {old.rpartition(".")[0] for old in _released.NAMES}:
        path = source.joinpath(*module.split("."))
        if path.with_suffix(".py").exists() or (path / "__init__.py").exists():
            assert sys.modules[f"abreast.{module}"].__spec__ is not None, module


def test_the_files_use_every_name_of_the_table_and_no_other():
    names = set()
    for path in FOLDER.glob("*.pt"):
        with zipfile.ZipFile(path) as archive:
            codes = pickletools.genops(archive.read(f"{path.stem}/data.pkl"))
        names |= {argument.replace(" ", ".") for code, argument, _ in codes if code.name == "GLOBAL"}
    assert {name.removeprefix("abreast.") for name in names if name.startswith("abreast.")} == set(_released.NAMES)


@pytest.mark.parametrize("name", EXPECTED["wrappers"])
def test_wrappers_give_the_same_output_and_can_be_saved_again(name):
    model = unpickle("wrappers.pt")[name]
    torch.save(model, again := io.BytesIO())
    again.seek(0)
    for each in (model, torch.load(again, weights_only=False)):
        output = each(X)
        assert_close(output, EXPECTED[name])
        output.sum().backward()


def test_members_keep_what_was_their_own():
    wrappers = unpickle("wrappers.pt")
    varied = wrappers["varied members"]
    assert wrappers["subset"].layer.weight is varied.layer.weight
    for index in range(3):
        member = varied.member(index)
        assert (member.gain, hasattr(member, "extra"), member.layer.weight.no_decay) == (1.0 + index, index == 1, True)
        assert_close(member.last, member.layer(X))
        assert_close(member(X), EXPECTED["varied members"][index])


def test_a_pickle_opens_in_a_process_that_has_not_imported_abreast():
    code = "import pickle; print(pickle.loads(b'cabreast._core.gather\\ngather\\n.').__name__)"
    environment = {**os.environ, "PYTHONPATH": str(Path(abreast.__file__).parents[1])}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == "gather"


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_resumes_from_pickled_objects(name):
    assert_close(train_step(*unpickle(f"{name}-objects.pt"), X), EXPECTED[name])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_resumes_from_state_dicts(name):
    weights, state = torch.load(FOLDER / f"{name}-state.pt", weights_only=True)
    model = ensemble()
    optimizer = OPTIMIZERS[name](model.parameters())
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_close(train_step(model, optimizer, X), EXPECTED[name])


def test_plans():
    plan, objects = abreast.Plan.from_json((FOLDER / "plan.json").read_text()), unpickle("objects.pt")
    assert {name: str(device) for name, device in plan.placement.items()} == EXPECTED["placement"]
    assert plan.peak_bytes == objects["peak bytes"] == EXPECTED["peaks"]
    assert plan == objects["plan"]


def test_public_names_and_their_results():
    objects = unpickle("objects.pt")
    assert all(value is getattr(abreast, name) for name, value in objects["public"].items())
    assert all(value is getattr(abreast.optim, name) for name, value in objects["optim"].items())
    assert_close(abreast.Ensemble([torch.nn.Identity() for _ in X])(objects["each"]), X)
    assert str(objects["report"].fallbacks[0]) in repr(objects["report"])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 exported the program.")
def test_an_exported_program():
    program = torch.export.load(FOLDER / "program.pt2").module()
    assert_close(program(*EXPECTED["operands"]), EXPECTED["convolved"])
