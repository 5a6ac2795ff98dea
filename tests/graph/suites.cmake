add_suite(graph/fusion LABELS compile)
