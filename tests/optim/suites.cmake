add_suite(optim/optim)
add_suite(optim/sparse_adam)
