add_suite(optim/optim)
