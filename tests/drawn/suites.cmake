add_suite(drawn/drawn RANKS 2)
if(TEST drawn/drawn/2)
  target_sources(accel_tests PRIVATE
    drawn/accel_run.cpp drawn/draw.cpp drawn/judging.cpp drawn/objects.cpp drawn/plain_run.cpp
    drawn/text.cpp)
  # Each number of ranks gets programs of its own.
  add_runs(drawn/thousands COMMAND drawn/drawn_test.cpp SLOW_RANKS 2)
  add_runs(drawn/hundreds COMMAND drawn/drawn_test.cpp SLOW_RANKS 1 3 4)
  set_property(TEST drawn/thousands/2 PROPERTY ENVIRONMENT DRAWN_SEEDS=0-1999)
  set_property(TEST drawn/thousands/2 PROPERTY TIMEOUT 1200)
  foreach(ranks 1 3 4)
    set_property(TEST drawn/hundreds/${ranks} PROPERTY ENVIRONMENT DRAWN_SEEDS=${ranks}0000-${ranks}0199)
  endforeach()
  add_suite(drawn/data/data RANKS 2 NEEDS_MPI)
endif()

if(TEST drawn/data/data/2)
  target_sources(accel_tests PRIVATE drawn/data/accel_run.cpp drawn/data/draw.cpp
    drawn/data/plain_run.cpp drawn/data/sources.cpp drawn/data/text.cpp)
  add_runs(drawn/data/thousands COMMAND drawn/data/data_test.cpp SLOW_RANKS 2 3)
  add_runs(drawn/data/hundreds COMMAND drawn/data/data_test.cpp SLOW_RANKS 1 4)
  foreach(ranks 2 3)
    set_tests_properties(drawn/data/thousands/${ranks} PROPERTIES
      ENVIRONMENT DRAWN_SEEDS=${ranks}0000-${ranks}1499 TIMEOUT 1200)
  endforeach()
  foreach(ranks 1 4)
    set_property(TEST drawn/data/hundreds/${ranks} PROPERTY ENVIRONMENT DRAWN_SEEDS=${ranks}0000-${ranks}0199)
  endforeach()
endif()
