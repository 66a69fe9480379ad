from tests.virtual import test_index


def exercise(device):
    test_index.test_index_agrees_with_a_dict_through_churn_and_growth(device, 600)
    test_index.test_first_weights_have_the_same_bits_on_every_backend(device)
