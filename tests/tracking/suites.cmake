add_suite(tracking/profile RANKS 2 SLOW_RANKS 1 LABELS trackers)
add_suite(tracking/progress LAUNCHES USES gpt_example LABELS trackers)
add_suite(tracking/trackers RANKS 1 2 LABELS trackers)
add_suite(tracking/viewers LAUNCHES LABELS trackers)
