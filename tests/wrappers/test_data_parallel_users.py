"""The models that abreast was founded for run unedited, with one device's answer and the work spread."""

import copy

import pytest
import torch

import abreast

from helpers.parallel import check
from helpers.twins import assert_same, assert_same_state, sim
from helpers.users import GeneratedWeights, Generator, PrototypeTagger, TimeMajor, padded_tokens

pytestmark = pytest.mark.usefixtures("float64")

# Uneven batches, then an even one, which must also be spread evenly.
SPLITS = pytest.mark.parametrize(
    ("devices", "batch", "spread"), [(2, 5, 1.25), (3, 7, 1.35), (4, 9, 1.4), (4, 3, None), (4, 8, 1.1), (3, 6, 1.1)]
)


def images(batch, size=6):
    return torch.randn(batch, 3, size, size, requires_grad=True)


@SPLITS
@pytest.mark.parametrize("loop", ["index", "iterating", "listing", "growing", "assign", "parameter", "data"])
def test_generated_weights(loop, devices, batch, spread):
    check(GeneratedWeights(loop), images(batch), images(batch), devices=devices, spread=spread)


@pytest.mark.parametrize("references", [4, 12])
def test_reference_batch_of_another_size(references):
    check(GeneratedWeights(), images(8), images(references))


@pytest.mark.parametrize("loop", ["index", "growing"])
def test_rows_stay_where_they_are(loop):
    model = GeneratedWeights(loop)
    # The first run tests the links.
    traffic = [check(copy.deepcopy(model), images(batch), images(batch)).trace for batch in (4, 4, 16)][1:]
    between = [{link: n for link, n in trace.copied_bytes.items() if "cpu" not in link} for trace in traffic]
    outputs = 2 * 12 * 12 * 8  # Bytes of a row of the result, and of its gradient.
    assert {link: n - 3 * outputs * ("sim:0" in link) for link, n in between[1].items()} == between[0]
    assert all("sim:0" in link or abs(int(link[0][-1]) - int(link[1][-1])) == 1 for link in between[1])


@SPLITS
def test_generator_that_takes_the_batch_size(devices, batch, spread):
    check(Generator(), batch, images(batch, 16), torch.randn(batch, 6), devices=devices, spread=spread)


def test_generator_at_full_resolution():
    check(Generator(), 4, images(4, 128), torch.randn(4, 6), tolerance=1e-9)


@SPLITS
def test_time_major_model(devices, batch, spread):
    settings = dict(devices=devices, spread=spread, options={"dim": 1})
    check(TimeMajor(), torch.randn(5, batch, 3), torch.randn(1, batch, 8, requires_grad=True), **settings)
    check(TimeMajor(), torch.randn(1, batch, 3), steps=4, method="sample", **settings)


def tagging(batch, classes):
    return *padded_tokens(batch), torch.randint(classes, (batch, 6)), torch.randn(classes, 16, requires_grad=True)


@SPLITS
def test_shared_prototypes(devices, batch, spread):
    check(PrototypeTagger(), *tagging(batch, 10), devices=devices, spread=spread)


@SPLITS
def test_as_many_prototypes_as_rows(devices, batch, spread):
    check(PrototypeTagger(), *tagging(batch, batch), devices=devices, spread=spread, slow=["sub"])
    options = {"dims": {"prototypes": None}}
    check(PrototypeTagger(), *tagging(batch, batch), devices=devices, spread=spread, options=options)


def test_prototypes_assigned_on_the_wrapper():
    twin = PrototypeTagger()
    model = abreast.DataParallel(copy.deepcopy(twin), sim(3))
    for _ in range(2):
        *batch, prototypes = tagging(7, 7)
        model.prototypes, twin.prototypes = prototypes, prototypes.detach().requires_grad_()
        results = model(*batch), twin(*batch)
        for loss, _ in results:
            loss.backward()
        assert_same(*results)
        assert_same(prototypes.grad, twin.prototypes.grad)
        assert_same_state(model, twin)
