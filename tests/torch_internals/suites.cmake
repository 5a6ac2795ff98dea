add_suite(torch_internals/internals)
