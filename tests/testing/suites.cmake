add_suite(testing/testing LAUNCHES)
