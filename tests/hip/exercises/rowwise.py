from tests.rowwise.test_built_in import check_layer_norm


def exercise(device):
    # Several rows to a wave, packed and not; then blocks, which reduce twice in a row. Ten
    # of those are enough for threads to share the sum of a column.
    for shape in (70, 8), (5, 37), (10, 1031):
        check_layer_norm(shape, device)
