"""Programs that the quick seeds do not draw, and that a wrapper can easily get wrong."""

import pytest
from programs.subjects import SUBJECTS
from programs.verdicts import judge

pytestmark = pytest.mark.usefixtures("float64")

TEMPLATE = """
def forward(self, x, y):
    a, b = self.first(x.tanh()), self.second(y * 2)
    {forward}

def caller(model, x, y, see):
    x, y = x * 1, y * 1
    {caller}
    see(p, q, x, y)
"""
STEP = "p, q = model(x, y); backward(score(p, q))"


def verdict(subject, forward, caller=STEP):
    return judge(TEMPLATE.format(forward=forward, caller=caller), subject)


@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.parametrize("view", ["", "[1:]"])
def test_a_view_that_a_function_made_is_returned_with_an_alias(name, view):
    forward = f"k = self.third(a + b); return Reverse.apply(k){view}, k.detach()"
    assert verdict(SUBJECTS[name], forward).kind == "equal"


@pytest.mark.parametrize("name", ["DataParallel", "DataParallel-shard"])
def test_the_weight_of_batch_norm_is_written_after_its_use(name):
    assert verdict(SUBJECTS[name], "b = self.norm(b); self.norm.weight.data.mul_(0.5); return a, b").kind == "equal"


def test_a_subset_writes_to_a_weight_that_an_earlier_call_has_saved():
    caller = "p, q = model(x, y); backward(score(p, q, *model(y, x)))"
    assert verdict(SUBJECTS["Ensemble-subset"], "self.second.weight.data.add_(1); return a, b", caller).kind == "equal"


def test_a_row_gets_other_memory_in_forward_mode():
    caller = "with forward_ad.dual_level(): p, q = model(x, y)"
    assert verdict(SUBJECTS["Ensemble-each"], "y.data = a.data * 0.5; return a, b", caller).kind == "equal"


def test_a_returned_argument_is_hooked_and_then_written_to_after_a_loop():
    forward = "return x, a + b * x.sum().item()"
    caller = "p, q = model(x, y); hook(p, torch.tanh); p[..., 1:].mul_(2); backward(score(p, q))"
    assert verdict(SUBJECTS["Ensemble-each"], forward, caller).kind == "equal"


def test_a_function_writes_to_an_argument_with_gradients_off():
    caller = "with torch.no_grad(): p, q = model(x, y)\n    see(q.requires_grad * p)"
    assert verdict(SUBJECTS["DataParallel"], "return a, DoubleInPlace.apply(x)", caller).kind == "equal"


def test_micro_batches_write_to_an_argument_in_inference_mode():
    forward = "k = x + self.gain; x.fill_(0.7); y = k + (x + self.gain); return a, b"
    caller = "with torch.inference_mode(): p, q = model(x, y)"
    assert verdict(SUBJECTS["ModelParallel-microbatches"], forward, caller).kind == "equal"


@pytest.mark.parametrize("name", ["Ensemble", "DataParallel(Ensemble)", "ModelParallel(Ensemble)"])
def test_a_hooked_member_takes_a_gradient_inside_the_callers_checkpoint(name):
    program = """
def prepare(self):
    self.first.register_forward_pre_hook(lambda module, args: args[0] + module.shift)

def forward(self, x, y):
    b = (x + self.norm.running_mean).detach().requires_grad_()
    return self.third(grad(self.first(b).sin().sum(), b)[0] + y), b * 1

def caller(model, x, y, see):
    with set_checkpoint_early_stop(False):
        p, q = checkpoint(model, x, y, use_reentrant=False)
    backward(score(p, q))
    see(p, q)
"""
    assert judge(program, SUBJECTS[name]).kind == "equal"


def test_a_member_writes_through_data_to_one_of_two_split_arguments_that_overlap():
    caller = "p, q = model(x, x.detach())"
    assert verdict(SUBJECTS["DataParallel(Ensemble)"], "y.data.add_(1); return a, x.t()", caller).kind == "warned"


@pytest.mark.parametrize("name", ["DataParallel", "DataParallel-shard", "DataParallel(Ensemble)"])
def test_a_weight_is_written_after_its_use_inside_the_callers_checkpoint(name):
    caller = """with set_checkpoint_early_stop(False): p, q = checkpoint(model, x, y, use_reentrant=False)
    backward(score(p, q))"""
    assert verdict(SUBJECTS[name], "self.second.weight.detach()[1:].neg_(); return a, b", caller).kind == "equal"


@pytest.mark.parametrize("name", ["DataParallel(Ensemble)", "ModelParallel(Ensemble)"])
def test_a_weight_gets_other_memory_after_its_use(name):
    forward = "self.second.weight.data = self.second.weight.data * 0.5; return a, b"
    assert verdict(SUBJECTS[name], forward).kind == "equal"


@pytest.mark.parametrize("name", ["DataParallel", "ModelParallel-microbatches"])
@pytest.mark.parametrize(
    ("change", "hook"), [("x.unsqueeze_(1); k = x[:, 0]", "torch.tanh"), ("x.t_(); k = x.t(); k.add_(1)", "see")]
)
def test_the_gradient_of_an_argument_that_the_model_has_reshaped(name, change, hook):
    forward = f"{change}; return self.third(a + k.sin()), k"
    caller = f"p, q = model(x, y); see(*grad(score(p, q), x, retain_graph=True)); hook(x, {hook})"
    caller += "; backward(score(p, q, x))"
    assert verdict(SUBJECTS[name], forward, caller).kind == "equal"


def test_a_view_of_a_shard_requires_a_gradient_even_under_no_grad():
    forward, caller = "return a, self.second.bias.expand(ROWS, WIDTH)", "p, q = torch.no_grad()(model)(x, y)"
    assert verdict(SUBJECTS["DataParallel-shard"], forward, f"{caller}; hook(q, torch.tanh)").kind == "equal"


@pytest.mark.parametrize("name", ["DataParallel", "DataParallel-shard", "ModelParallel-replicas", "ModelParallel-cuts"])
def test_a_selective_checkpoint_uses_weights_that_were_sent_before_it(name):
    contexts = "lambda: torch.utils.checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])"
    region = "lambda h: self.first(self.third(h)).sin() * h"
    forward = f"return torch.utils.checkpoint.checkpoint({region}, a, use_reentrant=False, context_fn={contexts}), b"
    assert verdict(SUBJECTS[name], forward).kind == "equal"
