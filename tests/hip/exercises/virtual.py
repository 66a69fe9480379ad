from tests.virtual import test_admission, test_cache


def exercise(device):
    test_cache.test_tables_that_share_a_slab_agree_with_dense_ones_through_churn(device, 24)
    test_admission.test_an_id_gets_its_row_at_its_nth_sighting(device, "zeros", 5)
