from tests.quantized import test_int8_output, test_lookup
from tests.serving import test_lookup as test_keyed


def exercise(device):
    test_lookup.test_every_format_at_aligned_and_odd_sizes(device, "int4")
    test_lookup.test_long_bags_and_strided_inputs(device)
    test_lookup.test_a_row_for_each_id(device)
    test_lookup.test_one_bag_with_nearly_all_the_ids(device, "mean")
    test_int8_output.test_each_feature_has_its_codes_and_then_its_range(device, (1, 7, 300, 4))
    test_keyed.test_it_answers_as_its_source_does(device, "int4")
