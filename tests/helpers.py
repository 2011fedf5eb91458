import torch
from safetensors.torch import load_file


def at_call(monkeypatch, owner, name, count, act):
    """Do `act` just before a method's `count`th call."""
    original, calls = getattr(owner, name), []

    def counted(self, *args):
        calls.append(None)
        if len(calls) == count:
            act(self)
        return original(self, *args)

    monkeypatch.setattr(owner, name, counted)


def crash(_):
    raise MemoryError


def same_weights(first, second):
    first, second = load_file(first), load_file(second)
    return all(torch.equal(first[name], second[name]) for name in first)
