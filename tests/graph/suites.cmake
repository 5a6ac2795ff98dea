add_suite(graph/capture ON_GPUS LABELS compile)
add_suite(graph/fusion LABELS compile)
