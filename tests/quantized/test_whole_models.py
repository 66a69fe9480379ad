"""`quantize` on a model that has tables among its layers."""

import pytest
import torch
from torch import nn

from kernelgen import EmbeddingBags, Table, VirtualTable, fbgemm, optim
from kernelgen.quantized import QuantizedEmbeddingBags, ServingBags, quantize

IDS = torch.tensor([[1, 2], [3, 19]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = EmbeddingBags([Table(20, 8, "id")], "mean")
        self.towers = nn.ModuleDict({"item": EmbeddingBags([Table(20, 8, "id")])})
        self.again, self.head = self.users, nn.Linear(8, 20, bias=False)
        self.head.weight = next(self.users.parameters())
        self.mix = nn.Linear(8, 8)

    def forward(self, ids):
        return self.head(self.mix(self.users(ids) + self.towers["item"](ids) + self.again(ids)))


def test_the_copy_answers_as_the_model_did_and_shares_nothing_with_it():
    model = Model()
    model.optimizer = optim.SGD(model.users, lr=0.1)
    served, expected = quantize(model, "fp32"), model(IDS)
    assert type(served) is Model and served.again is served.users and served.optimizer is None
    assert isinstance(served.towers["item"], QuantizedEmbeddingBags)
    expected.sum().backward()
    model.optimizer.step()
    assert not torch.allclose(model(IDS), expected)
    torch.testing.assert_close(served(IDS), expected)


def test_what_training_left_on_a_model_is_no_obstacle():
    model = Model()
    model.optimizers = [optim.Adam(model.users)]
    model.schedule = torch.optim.lr_scheduler.StepLR(model.optimizers[0], 1)
    model.last = {"scores": model(IDS)}
    served = quantize(model, "fp32")
    assert (served.optimizers, served.schedule) == ([None], None)
    assert torch.equal(served.last["scores"], model.last["scores"])
    torch.testing.assert_close(served(IDS), model(IDS))


def test_a_model_on_the_meta_device_takes_a_mapped_checkpoint(tmp_path):
    served = quantize(Model(), "int4")
    torch.save(served.state_dict(), tmp_path / "served.pt")
    with torch.device("meta"):
        empty = Model()
    loaded, saved = quantize(empty, "int4"), torch.load(tmp_path / "served.pt", mmap=True)
    loaded.load_state_dict(saved, assign=True)
    assert torch.equal(loaded(IDS), served(IDS))
    assert (
        loaded.towers.item.weights[0].data_ptr() == saved["towers.item.weight.id.int4"].data_ptr()
    )
    with pytest.raises(ValueError, match="have no rows to convert"):
        quantize(empty, device="cpu")


def test_a_table_goes_by_its_name_or_by_its_module_and_name():
    keep = {"users.id": torch.arange(20) < 5}
    served = quantize(Model(), {"id": "int4", "towers.item.id": "int8"}, keep=keep)
    assert [each.formats[0].name for each in (served.users, served.towers.item)] == ["int4", "int8"]
    assert [len(each.weights[0]) for each in (served.users, served.towers.item)] == [5, 20]
    with pytest.raises(ValueError, match=r"formats names \['item'\], but the tables are"):
        quantize(Model(), {"item": "int8"})
    with pytest.raises(TypeError, match="pass a mapping"):
        quantize(Model(), ["int8"])


def test_each_module_gets_a_file(tmp_path):
    model = nn.ModuleDict({"dense": Model(), "keyed": EmbeddingBags([VirtualTable(8)])})
    served = quantize(model, "fp32", path=tmp_path / "new/my model")
    torch.testing.assert_close(served["dense"](IDS), model["dense"](IDS))
    torch.testing.assert_close(
        ServingBags(tmp_path / "new/my model/keyed")(IDS), model["keyed"](IDS)
    )


def test_a_model_that_it_cannot_convert_is_refused():
    with pytest.raises(TypeError, match="Linear has no EmbeddingBags"):
        quantize(nn.Linear(2, 2))
    adapter = fbgemm.DenseTableBatchedEmbeddingBagsCodegen([(4, 4)], use_cpu=True)
    with pytest.raises(TypeError, match="SplitEmbInferenceConverter"):
        quantize(nn.Sequential(Model(), adapter))

    class Doubled(EmbeddingBags):
        def forward(self, ids):
            return 2 * super().forward(ids)

    with pytest.raises(TypeError, match="would lose the forward of 0, a Doubled"):
        quantize(nn.Sequential(Doubled([Table(4, 4)])))
