import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import actfuse
from actfuse import ops
from actfuse.kernels.launch import record_launches


def _observe(model, inputs):
    """Outputs, gradients and the state of the generator, from a fixed seed."""
    torch.manual_seed(1)
    model.zero_grad()
    y = tree_leaves(model(*copy.deepcopy(inputs)))[0]
    (y * torch.arange(y.numel(), device=y.device).cos().view(y.shape)).sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters()}
    return y, gradients, torch.get_rng_state()


@pytest.fixture
def ops_run(monkeypatch):
    """The name of each fused op whose kernels are called, in order."""
    names = []

    def watch(name):
        op = getattr(ops, name)

        def watched(*args, **kwargs):
            with record_launches() as launches:
                result = op(*args, **kwargs)
            names.extend([name] * bool(launches))
            return result

        monkeypatch.setattr(ops, name, watched)

    for name in ("bias_act", "linear_act", "mlp", "norm_mlp"):
        watch(name)
    return names


@pytest.fixture
def agree(ops_run):
    """Checks two models against each other, and returns the fused ops that the first one ran."""

    def check(fused, plain, *inputs):
        expected = _observe(plain, inputs)
        ops_run.clear()
        torch.testing.assert_close(_observe(fused, inputs), expected, rtol=2e-4, atol=2e-5)
        return list(ops_run)

    return check


@pytest.fixture
def fuse_checked(agree, device):
    """Fuses a model and checks that nothing else changed. Returns the report and the ops run."""

    def check(model, *inputs):
        model.to(device)
        plain = copy.deepcopy(model)
        before = [*model.named_modules(), *model.named_parameters()]
        state = torch.get_rng_state()
        report = actfuse.fuse(model)
        assert torch.equal(state, torch.get_rng_state())
        after = [*model.named_modules(), *model.named_parameters()]
        assert [(name, id(v)) for name, v in after] == [(name, id(v)) for name, v in before]
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
        return report, agree(model, plain, *(x.to(device) for x in inputs))

    return check
