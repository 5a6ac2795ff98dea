# What accel assumes about LibTorch's internals. These fail first when an upgrade changes them.
foreach(topic IN ITEMS autograd interception kernels memory precision private_members profiler
    random storage_guard)
  add_suite(torch_internals/${topic})
endforeach()

add_suite(torch_internals/streams ON_GPUS)
