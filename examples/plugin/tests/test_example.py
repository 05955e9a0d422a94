from opdeck.testing import conformance_tests

test_cosine_similarity = conformance_tests("cosine_similarity")
test_max_pool = conformance_tests("max_pool", backends=["fast"])
