import mmap

import pytest
import torch

from kernelgen.runtime.memory import pin, zeros_in_own_pages


@pytest.mark.parametrize("shape", [(0, 4), (3,), (1000, 7)])
def test_zeros_start_a_page(shape):
    zeros = zeros_in_own_pages(shape, torch.float16)
    assert zeros.untyped_storage().data_ptr() % mmap.PAGESIZE == 0
    assert torch.equal(zeros, torch.zeros(shape, dtype=torch.float16))


def test_too_many_zeros_are_a_memory_error():
    with pytest.raises(MemoryError, match="no room"):
        zeros_in_own_pages((2**40, 2**20), torch.float32)


def test_memory_is_pinned_in_place_and_once(hardware):
    zeros = zeros_in_own_pages((3 << 20,), torch.uint8)
    address = zeros.data_ptr()
    for _ in range(2):
        pin(zeros, hardware)
    assert zeros.is_pinned() == (hardware.type == "cuda")
    assert zeros.data_ptr() == address
