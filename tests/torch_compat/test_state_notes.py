import pickle

from torch import nn

from kernelgen.torch_compat import modules


def test_a_modules_notes_reach_its_load_through_a_pickle():
    class Own(modules.StoringModule):
        def save_tensors(self, saved, prefix, keep_vars):
            modules.notes_in(saved, prefix)["colour"] = "red"

        def load_tensors(self, loading):
            seen.append(loading.notes.get("colour"))

    seen, model = [], nn.Sequential(Own())
    model.load_state_dict(pickle.loads(pickle.dumps(model.state_dict())))
    model.load_state_dict(dict(model.state_dict()))
    assert seen == ["red", None]
